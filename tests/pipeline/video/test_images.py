import numpy as np
from PIL import ExifTags, Image

from pipeline.video.decoders import open_video


def test_exif_orientation_is_applied(tmp_path):
    expected = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # displayed rotated 90 degrees clockwise
    Image.fromarray(np.rot90(expected)).save(tmp_path / "0.png", exif=exif)
    video = open_video(tmp_path)
    assert video.size == (6, 4)
    assert np.array_equal(next(video.read_frames()).to_rgb_array(), expected)
