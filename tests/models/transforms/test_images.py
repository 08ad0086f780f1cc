import numpy as np
import pytest
import torch
from PIL import Image

from models.recipes import VideoInputConfig
from models.transforms.images import crop_video_frames, sample_video_frames


def test_video_crops_are_centered_only_at_inference():
    clip = np.zeros((1, 100, 100, 3), np.uint8)  # red is the column, green is the row
    clip[..., 0], clip[..., 1] = np.meshgrid(np.arange(100), np.arange(100))
    config = VideoInputConfig(frames=2, size=32, shift=0.5)
    frames = sample_video_frames([clip] * 20, config, None)
    random_crops = crop_video_frames(frames, config, torch.Generator().manual_seed(0))
    crops = torch.cat([crop_video_frames(frames[:1], config, None), random_crops]).numpy()
    centers = crops[..., :2].mean(axis=(1, 2, 3))
    assert crops.shape[1:] == (2, 32, 32, 3) and np.array_equal(crops[:, 0], crops[:, 1])
    assert centers[0] == pytest.approx(49.5, abs=1) and centers[1:].std(axis=0).min() > 3


@pytest.mark.parametrize("size", [32, 80])
def test_center_crops_match_pillow_under_autocast(size):
    frames = np.random.default_rng(0).integers(0, 256, (2, 1, 80, 80, 3), np.uint8)
    box = (3, 3, 77, 77)  # half of the maximum shift
    images = [Image.fromarray(clip[0]) for clip in frames]
    expected = np.array([image.resize((size, size), Image.BILINEAR, box) for image in images], int)
    with torch.autocast("cpu", torch.bfloat16):
        config = VideoInputConfig(size=size, shift=0.15)
        actual = crop_video_frames(torch.from_numpy(frames), config, None)
    assert np.abs(actual[:, 0].numpy() - expected).max() <= 1
