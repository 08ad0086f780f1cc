import numpy as np
from PIL import Image

from pipeline.video.decoders import open_video
from tests.helpers import run_jolo, write_tiny_dataset


def test_show_writes_an_image_or_a_video(dataset, tmp_path):
    run_jolo("show", dataset / "turn-hand-clockwise/s0-0.mp4", "--out", tmp_path / "a.png")
    saturation = np.asarray(Image.open(tmp_path / "a.png").convert("HSV"))[..., 1]
    assert max(saturation.shape[0], saturation.shape[1] // 4) == 480 and (saturation > 200).any()
    run_jolo("show", "squat/s0-0", "--root", dataset, "--out", tmp_path / "a.mp4")
    assert len(open_video(tmp_path / "a.mp4").timestamps) == 32


def test_show_does_not_overwrite_its_input(tmp_path):
    video = write_tiny_dataset(tmp_path, 1) / "class0/0000.mp4"
    original_bytes = video.read_bytes()
    assert "is the input video" in run_jolo("show", video, "--out", video, status=1).output
    assert video.read_bytes() == original_bytes
