"""Temporal sampling of the frames that patches are cropped from."""

import numpy as np

PAIR_SECONDS = 1 / 15


def sample_frame_indices(timestamps: np.ndarray) -> np.ndarray:
    """Return frame 0, then repeatedly the later frame nearest to 1/15 s after the previous one.

    At a constant rate that is every max(1, round(fps / 15))-th frame.
    """
    if len(timestamps) < 2:
        return np.arange(len(timestamps))
    # Extrapolate one frame, so that the last frame is not selected merely because the video ends.
    extended = np.append(timestamps, 2 * timestamps[-1] - timestamps[-2])
    targets = timestamps + PAIR_SECONDS + 1e-6
    after = np.searchsorted(extended, targets).clip(max=len(timestamps))
    nearest = after - (targets - extended[after - 1] < extended[after] - targets)
    successors = np.maximum(nearest, np.searchsorted(timestamps, timestamps, side="right")).tolist()
    indices = [0]
    while successors[indices[-1]] < len(timestamps):
        indices.append(successors[indices[-1]])
    return np.array(indices)


def sample_segment_midpoints(frame_count: int, sample_count: int) -> np.ndarray:
    return ((np.arange(sample_count) + 0.5) * frame_count / sample_count).astype(int)
