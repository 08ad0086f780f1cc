"""Selection of one person's track by its id or by a box."""

import numpy as np

from pipeline.errors import JoloError
from pipeline.poses.track_selection import TrackedPoses

type Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels

_MIN_IOU = 0.2  # the joints' box can be a third of the person's, which includes hair and clothes
_MAX_LISTED_TRACK_COUNT = 10


def match_track(
    tracked: TrackedPoses,
    frames: slice,
    size: tuple[int, int] | None,
    track_id: int | None,
    box: Box | None,
) -> int:
    """Return `track_id`, or else the track that overlaps `box` best in `frames`.

    `box` is in a frame of `size`. It bounds the person in one frame, or in all of `frames`. If both
    are given, the track must intersect the box, which detects ids that refer to other poses.
    """
    track_ids = [i for i in np.unique(tracked.track_ids[frames]).tolist() if i >= 0]
    listed_ids = ", ".join(map(str, track_ids[:_MAX_LISTED_TRACK_COUNT])) or "none"
    listed_ids += ", ..." * (len(track_ids) > _MAX_LISTED_TRACK_COUNT)
    remedy = f"Tracks in the clip's range: {listed_ids}. `show` draws their ids"
    if track_id is not None and track_id not in track_ids:
        raise JoloError(f"track {track_id} has no pose in the clip's range. {remedy}")
    if box is None:
        assert track_id is not None
        return track_id
    description = f"the box (left, top, right, bottom) = {box}, in pixels"
    if track_id is not None:
        if not _measure_overlap(tracked, frames, size, track_id, box)[1]:
            raise JoloError(f"track {track_id} is outside {description}. Clear one. {remedy}")
        return track_id
    overlaps = {i: _measure_overlap(tracked, frames, size, i, box) for i in track_ids}
    if not (matches := [i for i in track_ids if overlaps[i][1] >= _MIN_IOU]):
        raise JoloError(f"no track has an IoU of at least {_MIN_IOU} with {description}. {remedy}")
    return max(matches, key=overlaps.__getitem__)


def _measure_overlap(
    tracked: TrackedPoses, frames: slice, size: tuple[int, int] | None, track_id: int, box: Box
) -> tuple[float, float]:
    """Return the IoU averaged over `frames`, in which an absence counts as 0, and the peak IoU."""
    poses = tracked.select_tracks(frames, [track_id])
    if (keypoints := (poses.rescale_to_frame(size) if size else poses).keypoints) is None:
        raise JoloError("a box needs 2D poses, got only 3D poses. Use a `track` column")
    points = keypoints[:, 0].clip(0, size) if size else keypoints[:, 0]
    low, high = np.fmin.reduce(points, axis=1), np.fmax.reduce(points, axis=1)
    frame_ious = _compute_iou(low, high, box)
    span_iou = float(_compute_iou(np.fmin.reduce(low), np.fmax.reduce(high), box))
    presence = np.mean(~np.isnan(low[:, 0]))
    return max(frame_ious.mean(), span_iou * presence), max(frame_ious.max(), span_iou)


def _compute_iou(low: np.ndarray, high: np.ndarray, box: Box) -> np.ndarray:
    """`low` and `high` are (..., xy) corners. The result is 0 where they are NaN."""
    box_low, box_high = np.reshape(box, (2, 2))
    intersection = (np.minimum(high, box_high) - np.maximum(low, box_low)).clip(0).prod(axis=-1)
    union = (high - low).prod(axis=-1) + (box_high - box_low).prod() - intersection
    return np.nan_to_num(intersection / union)
