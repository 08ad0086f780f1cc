import numpy as np
import pytest

from pipeline.features.frame_sampling import sample_frame_indices


@pytest.mark.parametrize("fps", [5, 15, 22, 23.976, 25, 29.97, 37, 38, 59.94, 120, 240])
def test_constant_frame_rate_gives_a_constant_stride(fps):
    for frame_count in (1, 2, 76, 77, 78, 79):
        expected = list(range(0, frame_count, max(1, round(fps / 15))))
        assert sample_frame_indices(np.arange(frame_count) / fps).tolist() == expected


def test_repeated_timestamps_never_form_a_pair():
    timestamps = np.array([0, 0, 0, 0.5, 0.5, 1])
    assert timestamps[sample_frame_indices(timestamps)].tolist() == [0, 0.5, 1]
