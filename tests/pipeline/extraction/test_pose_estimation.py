import shutil

import numpy as np
import pytest

from tests.helpers import convert_to_rgb, encode_video, run_jolo, write_tiny_dataset

pytestmark = pytest.mark.usefixtures("stub_estimator", "inline_workers")


@pytest.fixture
def root(tmp_path):
    (write_tiny_dataset(tmp_path / "clips", 2) / "class0/0000.npz").unlink()
    return tmp_path / "clips"


def test_a_users_poses_are_neither_replaced_nor_shadowed(root):
    content = (root / "class1/0001.npz").read_bytes()
    (root / "class0/0000.json").write_text("[]")
    assert run_jolo("pose", root).output.count("already exists") == 2
    assert (root / "class1/0001.npz").read_bytes() == content
    assert not (root / "class0/0000.npz").exists()


def test_estimates_of_a_replaced_video_are_refused_and_then_replaced(root, extract):
    run_jolo("pose", root)
    assert "0000.npz: up to date" in run_jolo("pose", root).output
    encode_video(root / "class0/0000.mp4", [convert_to_rgb(np.zeros((48, 64)))] * 8)
    assert "other content" in extract(root, status=1)[0]
    assert "0000.npz: person detected in 0 of 8" in run_jolo("pose", root).output


def test_the_pose_cache_follows_content_and_survives_corruption(root, stub_estimator, tmp_path):
    run_jolo("pose", root / "class0/0000.mp4")
    run_jolo("pose", shutil.copyfile(root / "class0/0000.mp4", tmp_path / "copy.mp4"))
    assert stub_estimator.call_count == 1
    for path in tmp_path.glob("cache/jolo/poses/*"):
        path.write_bytes(b"corrupt")
    (tmp_path / "copy.npz").unlink()
    assert "8 of 8" in run_jolo("pose", tmp_path / "copy.mp4").output
    assert stub_estimator.call_count == 2
