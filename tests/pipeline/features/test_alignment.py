import numpy as np
import pytest

from pipeline.errors import VideoError
from tests.helpers import create_standing_poses, encode_video, extract_clip_features, save_poses


def test_poses_with_a_transposed_frame_size_are_rejected(tmp_path):
    video = encode_video(tmp_path / "a.mp4", np.zeros((4, 128, 160, 3), np.uint8))
    poses = save_poses(tmp_path / "a.npz", create_standing_poses(4), frame_size=(128, 160))
    with pytest.raises(VideoError, match="160x128 when upright, but its poses are for 128x160"):
        extract_clip_features(video, poses)
