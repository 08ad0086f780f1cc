import numpy as np
from scipy.io import savemat

from pipeline.video.depth import open_depth


def test_gray_levels_are_relative_to_the_median_depth_of_the_clip(tmp_path):
    depth = np.full((16, 24, 3), 2000, np.uint16)
    depth[0, :3, 0] = 0, 1900, 2100
    depth[..., 2] = 2200
    savemat(tmp_path / "a.mat", {"d_depth": depth})
    video = open_depth(tmp_path / "a.mat")
    first, _, last = (frame.to_rgb_array()[..., 0] for frame in video.read_frames())
    assert video.size == (24, 16)
    assert first[0, :4].tolist() == [0, 148, 108, 128]  # 5 mm per level; nearer is brighter
    assert (last == 88).all()
