import numpy as np
import pytest

from models.inference.timeline import plan_windows
from pipeline.config import FeatureConfig
from pipeline.datasets.types import ClipSources
from pipeline.features.source_reader import SourceReader
from pipeline.poses.layouts import JOLO14
from tests.helpers import create_standing_poses, save_poses


def test_the_last_window_ends_with_the_video_and_boundaries_bisect_the_centers(tmp_path):
    pose_path = save_poses(tmp_path / "a.npz", create_standing_poses(105))  # 3.5 s
    reader = SourceReader(ClipSources("a", str(pose_path)), FeatureConfig("custom", JOLO14, 2))
    windows = plan_windows(reader, length=2, stride=1, per_person=False)
    actual = [(w.time_range.start, w.time_range.end, w.start, w.end) for w in windows]
    expected = [(0, 2, 0, 1.5), (1, 3, 1.5, 2.25), (1.5, 3.5, 2.25, 3.5)]
    assert np.array(actual) == pytest.approx(np.array(expected))
