import numpy as np
import pytest

from pipeline.shards.format import decode_stored_array
from tests.helpers import create_standing_poses, encode_video, extract_clip_features, save_poses


def test_crops_are_sampled_at_the_midpoints_of_16_equal_segments(tmp_path):
    images = [np.full((128, 160, 3), 5 * index, np.uint8) for index in range(48)]
    video = encode_video(tmp_path / "a.mkv", images, codec="ffv1")
    poses = save_poses(tmp_path / "a.npz", create_standing_poses(48))
    stored = extract_clip_features(video, poses, ("rgb",), crop_size=32)["rgb"]
    frame_indices = decode_stored_array("rgb", stored).mean(axis=(1, 2, 3)) / 5
    assert frame_indices == pytest.approx(np.arange(1, 48, 3), abs=0.45)
