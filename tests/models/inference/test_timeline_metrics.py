import pytest

from models.inference.timeline_metrics import compute_timeline_metrics


def test_each_annotated_segment_matches_once_and_the_background_is_no_segment():
    videos = [("aaaaaaaaaa..bbbb", "aaa.aa......bb.."), ("cccc", "aaaa"), ("..", ".c")]
    metrics = compute_timeline_metrics(
        [[None if name == "." else name for name in labels] for labels in video] for video in videos
    )
    assert metrics["frame_accuracy"] == 10 / 22
    assert (metrics["annotated_segments"], metrics["predicted_segments"]) == (3, 5)
    assert metrics["segment_f1"] == pytest.approx({"0.1": 4 / 8, "0.25": 4 / 8, "0.5": 2 / 8})
