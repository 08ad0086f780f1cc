"""Detection of poses that were estimated at another frame size or frame rate than their video's.

Frames are decoded only if the coordinates or the pose count make such a mismatch possible.
"""

import numpy as np
from PIL import Image

from pipeline.config import MAX_PERSONS
from pipeline.errors import VideoError
from pipeline.poses.sequence import PoseSequence
from pipeline.poses.track_selection import TrackedPoses
from pipeline.video.decoders import open_video
from pipeline.video.frame import VideoDecoder

_SAMPLE_COUNT = 12  # poses that are compared with frames
_WINDOW_LENGTH = 150  # poses that the samples are taken from, which bounds the decoding time
_POINTS_PER_BONE = 5
_GRID_SIZE, _CELL_SIZE = 48, 4  # thumbnails have 48 cells of 4 pixels on their longer side

_CONFIDENT_SCORE = 0.5  # estimators give lower scores to joints that they extrapolate
_MAX_SMALLER_SCALE = 0.75
_ENLARGEMENTS = np.array([4 / 3, 1.5, 1.75, 2, 2.25, 2.5, 3, 4, 6])
_SCALES = (*1 / _ENLARGEMENTS, 1.2, *_ENLARGEMENTS)
_STRETCHED_SIZES = ((256, 256), (340, 256), (640, 480), (640, 640))  # common estimator inputs
_COMMON_FRAME_RATES = (5, 10, 12, 15, 24, 25, 30)

# Thresholds from JHMDB clips with MediaPipe poses, both unmodified and rescaled or subsampled.
_MIN_CORRELATION, _CORRELATION_MARGIN = 0.22, 0.15
_REJECTED_VARIATION_RATIO, _ACCEPTED_VARIATION_RATIO = 1.2, 0.95


def require_matching_frame_size(video: VideoDecoder, tracked: TrackedPoses, strict: bool) -> None:
    """Unless `strict`, reject only transposed sizes and poses that are mostly outside the frame."""
    poses, (width, height) = tracked.poses, video.size
    if poses.frame_size == (height, width) != video.size:
        raise VideoError(
            f"{video.path}: {width}x{height} when upright, but its poses are for {height}x{width}. "
            "Estimate them on upright frames"
        )
    if poses.keypoints is None or poses.frame_size is not None:
        return
    joints = _sample_joints(poses, _CONFIDENT_SCORE if strict else 0) / video.size
    if not len(joints):
        return
    outside_fraction = (joints > 1).any(axis=1).mean()
    cause = f"{outside_fraction:.0%} of the joints lie outside the frame"
    is_mismatched = outside_fraction > 0.5
    if strict:
        # A close-up also has joints outside, but not its head, and it is rarely at the right edge.
        is_displaced = np.median(joints[:, 0]) > 0.7 or np.quantile(joints[:, 1], 0.1) > 0.7
        is_mismatched = outside_fraction > 0.2 and is_displaced
        if sizes := _list_candidate_sizes(joints, video.size):
            own, *others = _correlate_motion(video, tracked, [video.size, *sizes])
            if max(others) > max(_MIN_CORRELATION, own + _CORRELATION_MARGIN):
                is_mismatched, size = True, sizes[np.argmax(others)]
                cause = f"the joints follow its motion in a frame of about {size[0]}x{size[1]}"
            elif own > max(_MIN_CORRELATION, *others):
                is_mismatched = False
    if is_mismatched:
        raise VideoError(
            f"{video.path}: its frames are {width}x{height}, but {cause}. Pass --pose-size with "
            f"the size that the poses were estimated at; --pose-size {width}x{height} confirms "
            "the video's"
        )


def require_matching_frame_rate(video: VideoDecoder, tracked: TrackedPoses) -> None:
    """Check poses that end before their video: a lower frame rate, or a person who left."""
    pose_count, frame_count = len(tracked.poses), len(video.timestamps)
    ratio, fps = frame_count / max(pose_count, 1), _get_frame_rate(video)
    is_near_end = frame_count - pose_count <= max(2, min(0.15 * pose_count, fps))
    if tracked.poses.keypoints is None or is_near_end:
        return
    # A small ratio is detectable only after it has accumulated to an offset of several frames.
    start = int(max(0, min(10 / (ratio - 1), pose_count) - _WINDOW_LENGTH))
    indices, points = _sample_bone_points(video, tracked, start, pose_count, gap=0)
    if not len(indices):
        return
    steps = np.array([1, ratio, *(step for step in (1.2, 2, 3) if step < ratio)])
    frame_indices = (steps[:, None] * indices).round().astype(int)
    variation_ratios = np.ones(1)
    if (thumbnails := _read_thumbnails(video, frame_indices)) is not None:
        variation_ratios = _compare_frame_steps(thumbnails, points[0])
    step, variation_ratio = steps[1 + variation_ratios.argmax()], variation_ratios.max()
    if variation_ratio < _REJECTED_VARIATION_RATIO:
        # In a short video, almost any pose count matches one of the common frame rates.
        rates = [rate for rate in _COMMON_FRAME_RATES if rate < fps and frame_count > 100]
        common_steps = np.array([*range(2, 7), *(fps / rate for rate in rates)])
        is_common_ratio = (abs(frame_count / common_steps - pose_count) < 1).any()
        is_aligned = variation_ratio < _ACCEPTED_VARIATION_RATIO
        if is_aligned or not is_common_ratio or _ends_at_edge(tracked.poses, video.size):
            return
        step = ratio
    raise VideoError(
        f"{video.path}: {frame_count} frames at {fps:.3g} fps, but its {pose_count} poses fit "
        f"about {fps / step:.3g} fps. Estimate poses on every frame. If no person is visible after "
        f"frame {pose_count - 1}, trim the video there, or save the poses as .npz with NaN for the "
        "remaining frames"
    )


def _get_frame_rate(video: VideoDecoder) -> float:
    return float(len(video.timestamps) - 1) / max(video.timestamps[-1], 1e-3)


def _sample_joints(poses: PoseSequence, min_score: float) -> np.ndarray:
    """Return (joints, xy) from up to 1,000 frames, with at least `min_score` if any joint has."""
    assert poses.keypoints is not None
    frames = slice(None, None, len(poses) // 1000 + 1)
    selected = ~np.isnan(poses.keypoints[frames, ..., 0])
    if (
        poses.scores is not None
        and (confident := selected & (poses.scores[frames] >= min_score)).any()
    ):
        selected = confident
    return poses.keypoints[frames][selected]


def _list_candidate_sizes(joints: np.ndarray, size: tuple[int, int]) -> list[tuple[int, int]]:
    """Return the other frame sizes that fit `joints`, (joints, xy) as fractions of `size`."""
    extent = np.quantile(joints, 0.95, axis=0).max()
    if _MAX_SMALLER_SCALE < extent <= 1:
        return []
    sizes = np.array([*np.outer(_SCALES, size).round(), *_STRETCHED_SIZES], int)
    scales = sizes / size
    is_candidate = scales.max(axis=1) > 1.1 if extent > 1 else scales.min(axis=1) < 0.8
    is_candidate &= (scales >= np.quantile(joints, 0.75, axis=0)).all(axis=1)
    return [(width, height) for width, height in sizes[is_candidate].tolist()]


def _ends_at_edge(poses: PoseSequence, size: tuple[int, int]) -> bool:
    last_pose = poses.map_arrays(lambda array: array[-1:]).rescale_to_frame(size)
    joints = _sample_joints(last_pose, _CONFIDENT_SCORE) / size
    return not len(joints) or bool((abs(np.median(joints, axis=0) - 0.5) > (0.35, 0.42)).any())


def _sample_bone_points(
    video: VideoDecoder, tracked: TrackedPoses, start: int, stop: int, gap: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return pose indices in [start, stop - gap), and points on the main persons' bones.

    The points are (2, indices, points, xy), at each index and `gap` poses later, as fractions of
    the frame size.
    """
    indices = start + np.flatnonzero(
        (tracked.track_ids[start : max(stop - gap, 0)] >= 0).any(axis=1)
    )
    if not len(indices):
        return indices, np.empty(0)
    window = slice(indices[0], indices[0] + _WINDOW_LENGTH + gap)
    indices = indices[indices < window.stop - gap]
    indices = indices[:: -(-len(indices) // _SAMPLE_COUNT)]
    poses = tracked.select_tracks(window, tracked.select_valid_tracks(window)[:MAX_PERSONS])
    keypoints = poses.rescale_to_frame(video.size).keypoints
    assert keypoints is not None
    joints = keypoints[np.stack([indices, indices + gap]) - window.start] + 0.5
    points = np.linspace(joints, joints[..., poses.layout.parents, :], _POINTS_PER_BONE, axis=2)
    points[:, :, 0] = joints  # even if the parent joint is missing
    return indices, points.reshape(2, len(indices), -1, 2) / video.size


def _read_thumbnails(video: VideoDecoder, indices: np.ndarray) -> np.ndarray | None:
    """Return (*indices.shape, height, width) gray levels, or None if the video is corrupt."""
    width, height = (_CELL_SIZE * -(-_GRID_SIZE * side // max(video.size)) for side in video.size)
    thumbnails = np.zeros((*indices.shape, height, width), np.float32)
    try:
        frames = open_video(video.path).read_frames()  # the same on CPU and NVDEC workers
        for index, frame in zip(range(indices.max() + 1), frames, strict=False):
            if index in indices:
                image = Image.fromarray(frame.to_rgb_array()).convert("L")
                image = image.resize((width, height), Image.Resampling.BOX)
                thumbnails[indices == index] = np.asarray(image)
    except VideoError:  # reported by the modalities that need the frames
        return None
    return thumbnails


def _correlate_motion(
    video: VideoDecoder, tracked: TrackedPoses, pose_sizes: list[tuple[int, int]]
) -> list[float]:
    """Return, per pose size, Pearson's r between the bones' speeds and the frame differences."""
    gap = max(1, round(_get_frame_rate(video) / 10))
    stop = min(len(tracked.poses), len(video.timestamps))
    indices, points = _sample_bone_points(video, tracked, 0, stop, gap)
    images = _read_thumbnails(video, np.stack([indices, indices + gap])) if len(indices) else None
    if images is None:
        return [0] * len(pose_sizes)
    rows, columns = np.array(images.shape[2:]) // _CELL_SIZE
    cells = abs(images[1] - images[0]).reshape(-1, rows, _CELL_SIZE, columns, _CELL_SIZE)
    differences = _standardize_maps(cells.mean(axis=(2, 4)))
    speeds = np.nan_to_num(np.linalg.norm((points[1] - points[0]) * video.size, axis=-1))
    centers = np.nan_to_num(points.mean(axis=0)) * video.size * (columns, rows)
    correlations = []
    for size in pose_sizes:
        x, y = np.moveaxis(centers / size - 0.5, -1, 0)[..., None]
        x_weights = np.exp(-0.5 * (np.arange(columns) - x).clip(-8, 8) ** 2)
        y_weights = np.exp(-0.5 * (np.arange(rows) - y).clip(-8, 8) ** 2)
        speed_maps = (y_weights * speeds[..., None]).transpose(0, 2, 1) @ x_weights
        correlations.append(float((_standardize_maps(speed_maps) * differences).sum()))
    return correlations


def _standardize_maps(maps: np.ndarray) -> np.ndarray:
    """Compress the range of (maps, rows, columns), center each, and scale all to a norm of 1."""
    maps = np.sqrt(maps)
    maps -= maps.mean(axis=(1, 2), keepdims=True)
    return maps / max(float(np.linalg.norm(maps)), 0.01)


def _compare_frame_steps(thumbnails: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return how many times lower the variation is in each of `thumbnails[1:]` than in the first.

    It is low on an empty background too, so it must also be low relative to misaligned points.
    """
    shifted_points = [np.roll(points, shift, axis=0) for shift in range(len(points))]
    variations = 1 + np.array(
        [
            [_compute_variation(images, shifted) for shifted in shifted_points]
            for images in thumbnails
        ]
    )
    absolute, relative = variations[:, 0], variations[:, 0] / variations.mean(axis=1)
    return np.minimum(absolute[0] / absolute[1:], relative[0] / relative[1:])


def _compute_variation(images: np.ndarray, points: np.ndarray) -> float:
    """Return the mean change of a point's gray level between any two of `images`.

    It is small if the points stay on the same parts of a person.
    """
    is_inside = ((points >= 0) & (points < 1)).all(axis=-1)
    x, y = (np.where(is_inside[..., None], points, 0) * images.shape[:0:-1]).astype(int).T
    levels = images[np.arange(len(images)), y, x].T
    changes = abs(levels[:, None] - levels)[is_inside[:, None] & is_inside]
    return float(changes.sum() / max(len(changes), 1))
