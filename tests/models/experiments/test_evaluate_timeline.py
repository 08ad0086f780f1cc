import re

import numpy as np

from models.inference.clip_classifier import ClipClassifier
from tests.helpers import create_standing_poses, run_jolo, save_poses


def test_timelines_are_scored_against_annotated_ranges(run, tmp_path, monkeypatch):
    def classify_as_squat(classifier, inputs):
        return np.float32([name == "squat" for name in classifier.classes]), is_unknown

    def evaluate(*rows, status=0):
        (path := tmp_path / "ranges.csv").write_text("\n".join(["poses,label,start,end", *rows]))
        options = ["--root", path, "--window", 1, "--stride", 1]
        return run_jolo("evaluate", run, *options, status=status).output

    monkeypatch.setattr(ClipClassifier, "classify_inputs", classify_as_squat)
    is_unknown, keypoints = False, create_standing_poses(150)
    keypoints[90:] = np.nan  # so the timeline is one squat, from 0 to 3 s of 5
    save_poses(tmp_path / "a.npz", keypoints)
    output = evaluate("a.npz,squat,0,1", "a.npz,unknown,2,3")
    assert re.findall(r"([\d.]+)%", output) == ["60.0", "66.7", "66.7", "0.0"]
    assert "overlaps" in evaluate("a.npz,squat,0,2", "a.npz,unknown,1,3", status=1)
    assert "not trained on class 'fly'" in evaluate("a.npz,fly,0,2", status=1)
    assert "a@0-9: clip range" in evaluate("a.npz,squat,0,9", status=1)
    assert "need --root" in run_jolo("evaluate", run, "--window", 2, status=2).output
    is_unknown = True  # from 0 to 3 s, which is background unless a row is labeled so
    assert re.findall(r"([\d.]+)%", evaluate("a.npz,squat,4,5"))[0] == "80.0"
    assert re.findall(r"([\d.]+)%", evaluate("a.npz,unknown,0,3"))[0] == "100.0"
