import json

from tests.helpers import run_jolo


def test_flow_separates_classes_with_identical_skeletons(tmp_path):
    assert "synthetic" in run_jolo("demo", "--out", tmp_path).output
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    skeleton, fused = metrics["streams"]["joint"]["top1"], metrics["fused"]["top1"]
    # Two of the six classes have the same skeleton, so its expected accuracy is at most 5/6.
    assert 0.7 < skeleton < 0.92 and fused >= 0.94
