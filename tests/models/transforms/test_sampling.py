import numpy as np
import pytest
import torch

from models.transforms.packing import PaddedClips, pack_single_clip
from models.transforms.sampling import (
    compute_motion_progress,
    convert_progress_to_frames,
    sample_uniform_positions,
)


def resample_by_motion(positions, points, weight):
    frames, lengths = torch.from_numpy(points).float()[None], torch.tensor([len(points)])
    clip = PaddedClips(frames, lengths, compute_motion_progress(frames, lengths, weight))
    frame_indices = convert_progress_to_frames(pack_single_clip(clip), torch.tensor(positions))
    return frame_indices[0, 0].numpy()


def test_views_span_the_clip():
    [views] = sample_uniform_positions(torch.tensor([100]), 10, 0.5, None, view_count=3).numpy()
    assert views[0, 0] < 1 and views[2, -1] > 98 and np.allclose(np.diff(views), 7.5)
    early, late = sample_uniform_positions(torch.tensor([100]), 10, 0.5, None, 5)[0, 3:].numpy()
    assert 45 < early[-1] < 50 < late[0] < 55 and np.allclose(np.diff([early, late]), 5)


def test_idle_frames_get_few_samples_despite_missing_joints():
    trajectory = np.append(np.zeros(80), np.arange(1, 21))  # static for 80 % of the clip
    points = np.tile(trajectory[:, None, None, None], (1, 2, 3, 2))
    points[:, 1], points[10:20, 0, 0] = np.nan, np.nan
    positions = resample_by_motion(np.linspace(0, 99, 100), points, 0.75)
    assert positions[[0, -1]] == pytest.approx((0, 99)) and (np.diff(positions) > 0).all()
    assert (positions < 79).mean() == pytest.approx(0.25 * 0.8, abs=0.03)


@pytest.mark.parametrize("speed", [0, 1])
def test_constant_speed_clips_are_sampled_evenly(speed):
    points, positions = speed * np.arange(50.0).reshape(-1, 1, 1, 1), np.linspace(0, 49, 16)
    assert resample_by_motion(positions, points, 0.85) == pytest.approx(positions, abs=1e-4)


def test_track_discontinuities_do_not_attract_samples():
    points = np.arange(100.0).reshape(-1, 1, 1, 1)
    points[40:60] += 1000
    positions = np.linspace(0, 99, 16)
    assert resample_by_motion(positions, points, 0.85) == pytest.approx(positions, abs=2.5)
