import re

import numpy as np

from tests.helpers import (
    corrupt_packet,
    create_standing_poses,
    encode_video,
    run_jolo,
    save_poses,
    write_tiny_dataset,
)
from tests.reference import generate_images


def test_check_reports_unusable_clips_and_estimates_the_disk_space(tmp_path):
    root = write_tiny_dataset(tmp_path, 6)
    (root / "class0/0000.mp4").write_bytes(b"corrupt")
    save_poses(root / "class1/0001.npz", create_standing_poses(20, 30, 24, 0.4))
    keypoints = create_standing_poses(8, 30, 24, 0.4)
    keypoints[:6] = np.nan
    save_poses(root / "class0/0002.npz", keypoints)
    output = " ".join(
        run_jolo("check", "--root", root, "--modality", "jfp", status=1).output.split()
    )
    for expected in ("class0 3", "default=test 1", "a pose 85.0%", "unusable clips 2", "0.1 MB"):
        assert expected in output
    assert "not a video" in output and re.search(r"8 frames \(0.2 s\).* 20 poses", output)


def test_corrupt_frame_data_is_detected_unless_quick_is_set(tmp_path):
    video = encode_video(tmp_path / "wave/a.avi", generate_images(64, 48, 0), codec="mpeg4")
    corrupt_packet(video, video, 0)
    save_poses(video.with_suffix(".npz"), create_standing_poses(8, 30, 24, 0.4))
    run_jolo("check", "--root", tmp_path, "--workers", 1, "--quick")
    assert "a.avi" in run_jolo("check", "--root", tmp_path, "--workers", 1, status=1).output
