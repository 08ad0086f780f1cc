"""Association of detections into tracks, one per person.

Distances are in body sizes (the diagonal of a pose's bounding box), so the same thresholds apply to
pixels and meters.
"""

import numpy as np

from pipeline.poses.sequence import PoseSequence
from pipeline.utils.jit import jit_exact
from pipeline.utils.watchdog import send_heartbeat

MAX_GAP_FRAMES = 60  # a track ends after more frames than this without a detection
# Gate on the distance from a track's predicted pose; it widens with each undetected frame.
_BASE_MATCH_DISTANCE, _DRIFT_PER_FRAME, _MAX_MATCH_DISTANCE = 0.45, 0.04, 1.0
_MAX_MATCH_COST = _MAX_MATCH_DISTANCE + 0.5
_NO_MATCH_COST = 1e6
_MAX_ID_OVERLAP_FRAMES = 5  # a sensor may briefly report one person under both an old and a new id


def assign_track_ids(poses: PoseSequence) -> np.ndarray:
    """Return each detection's track id: (frames, persons) int32, -1 for an empty slot."""
    positions = np.ascontiguousarray(poses.positions)
    present = ~np.isnan(positions[..., 0]).all(axis=2)
    if poses.body_ids is not None:
        return _merge_body_ids(positions, np.where(present, poses.body_ids, -1))
    return _track_by_distance(positions, present, _create_track_state(*positions.shape[1::2]))


class PoseTracker:
    """`assign_track_ids` for one frame at a time. It keeps only the frames that a gap can span."""

    def __init__(self, slot_count: int, joint_count: int) -> None:
        shape = (2 * (MAX_GAP_FRAMES + 1), slot_count, joint_count, 2)
        self._positions, self._present = np.zeros(shape, np.float32), np.zeros(shape[:2], bool)
        self._state, self._frame_count = _create_track_state(slot_count, 2), 0
        # Two persons load the matching code now, which would otherwise stall a live frame.
        present = np.ones((1, 2), bool)
        _track_by_distance(np.zeros((1, 2, 1, 2), np.float32), present, _create_track_state(2, 2))

    def update_tracks(self, poses: np.ndarray) -> np.ndarray:
        """Return the track ids of (slots, joints, xy) poses, -1 for a slot of NaN."""
        if self._frame_count == len(self._positions):
            half = self._frame_count = self._frame_count // 2
            self._positions[:half], tracks = self._positions[half:], self._state[0]
            tracks[:, 1] = np.maximum(tracks[:, 1] - half, -1)
        frame, stop = self._frame_count, self._frame_count + 1
        self._positions[frame], self._present[frame] = poses, ~np.isnan(poses[..., 0]).all(axis=1)
        self._frame_count = stop
        return _track_by_distance(self._positions[:stop], self._present[:stop], self._state, frame)[
            frame
        ]


@jit_exact
def compute_body_size(pose: np.ndarray) -> float:
    """Return the bounding box diagonal of a (joints, coordinates) pose."""
    total = 0.0
    for axis in range(pose.shape[1]):
        low, high = np.inf, -np.inf
        for value in pose[:, axis]:
            if not np.isnan(value):
                low, high = min(low, value), max(high, value)
        total += max(high - low, 0.0) ** 2
    return np.sqrt(total)


@jit_exact
def _compute_match_cost(
    previous: np.ndarray, velocity: np.ndarray, gap: int, pose: np.ndarray
) -> float:
    """Return mean joint distance plus penalties, with `previous` extrapolated by `gap` frames."""
    total, common_count, union_count = 0.0, 0, 0
    for joint in range(len(pose)):
        was_visible, is_visible = not np.isnan(previous[joint, 0]), not np.isnan(pose[joint, 0])
        union_count += was_visible or is_visible
        if was_visible and is_visible:
            squared_distance = 0.0
            for axis in range(pose.shape[1]):
                expected = previous[joint, axis] + velocity[axis] * min(gap, 10)
                squared_distance += (pose[joint, axis] - expected) ** 2
            total += np.sqrt(squared_distance)
            common_count += 1
    if not common_count:
        return _NO_MATCH_COST
    size = max(compute_body_size(previous), compute_body_size(pose))
    if not size and common_count == len(pose):  # all joints coincide: match the nearest track
        return _BASE_MATCH_DISTANCE * total / (total + 1)
    distance = total / common_count / max(size, 1e-9)
    max_distance = min(_BASE_MATCH_DISTANCE + _DRIFT_PER_FRAME * (gap - 1), _MAX_MATCH_DISTANCE)
    if distance > max_distance:
        return _NO_MATCH_COST
    # Penalize partial poses and stale tracks, so that they do not displace a continuous track.
    return distance + 0.2 * (1 - common_count / union_count) + 0.02 * min(gap - 1, 10)


@jit_exact
def _compute_cost_matrix(
    positions: np.ndarray, frame: int, tracks: np.ndarray, velocities: np.ndarray
) -> np.ndarray:
    costs = np.full((len(tracks), positions.shape[1]), _NO_MATCH_COST)
    for row in range(len(tracks)):
        last_frame, last_slot = tracks[row, 1], tracks[row, 2]
        if last_frame >= 0 and frame - last_frame <= MAX_GAP_FRAMES + 1:
            for slot in range(positions.shape[1]):
                previous, pose = positions[last_frame, last_slot], positions[frame, slot]
                gap = frame - last_frame
                costs[row, slot] = _compute_match_cost(previous, velocities[row], gap, pose)
            # Penalize short tracks: an estimator sometimes splits a person into two detections.
            costs[row] += 0.25 / (1 + tracks[row, 3] / 10)
    return costs


@jit_exact
def _update_tracks(
    positions: np.ndarray,
    frame: int,
    present: np.ndarray,
    matches: np.ndarray,
    tracks: np.ndarray,
    velocities: np.ndarray,
    track_ids: np.ndarray,
) -> None:
    """Extend the track in row `matches[slot]` for each slot; start a track where that is -1."""
    for slot in np.flatnonzero(matches >= 0):
        row = matches[slot]
        previous, gap = positions[tracks[row, 1], tracks[row, 2]], frame - tracks[row, 1]
        for axis in range(velocities.shape[1]):
            velocity = np.nanmean(positions[frame, slot, :, axis] - previous[:, axis]) / gap
            velocities[row, axis] += 0.3 * (velocity - velocities[row, axis])
        tracks[row, 1], tracks[row, 2], tracks[row, 3] = frame, slot, tracks[row, 3] + 1
        track_ids[slot] = tracks[row, 0]
    for slot in np.flatnonzero(present & (matches < 0)):
        row = np.argmin(tracks[:, 1])  # evict the least recently matched track
        track_ids[slot] = tracks[:, 0].max() + 1
        tracks[row] = np.int64(track_ids[slot]), frame, slot, 1
        velocities[row] = 0


@jit_exact
def _track_single_detections(
    positions: np.ndarray,
    present: np.ndarray,
    start: int,
    tracks: np.ndarray,
    velocities: np.ndarray,
    track_ids: np.ndarray,
) -> int:
    """Track from `start` to the first frame with multiple detections. Return its index or -1."""
    for frame in range(start, len(present)):
        slots = np.flatnonzero(present[frame])
        if len(slots) > 1:
            return frame
        for slot in slots:
            costs = _compute_cost_matrix(positions, frame, tracks, velocities)[:, slot]
            matches = np.full(present.shape[1], -1)
            matches[slot] = costs.argmin() if costs.min() < _MAX_MATCH_COST else -1
            frame_ids = track_ids[frame]
            _update_tracks(positions, frame, present[frame], matches, tracks, velocities, frame_ids)
    return -1


def _create_track_state(slot_count: int, axis_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the tracks (id, last frame index, last slot, detection count) and their velocities."""
    tracks = np.full((2 * slot_count + 6, 4), -1, np.int64)
    return tracks, np.zeros((len(tracks), axis_count))


def _track_by_distance(
    positions: np.ndarray, present: np.ndarray, state: tuple[np.ndarray, np.ndarray], frame: int = 0
) -> np.ndarray:
    """Track from `frame` on. `state` is that after the preceding frames, and is updated."""
    slot_count = positions.shape[1]
    track_ids = np.full(present.shape, -1, np.int32)
    while (frame := _track_single_detections(positions, present, frame, *state, track_ids)) >= 0:
        from scipy.optimize import linear_sum_assignment  # slow to import

        send_heartbeat()
        # Clipped, so that two poor matches never cost less than one good match and one new track.
        costs = np.minimum(_compute_cost_matrix(positions, frame, *state), _MAX_MATCH_COST)
        rows, columns = linear_sum_assignment(costs)
        matches = np.empty(slot_count, np.int64)
        matches[columns] = np.where(costs[rows, columns] < _MAX_MATCH_COST, rows, -1)
        _update_tracks(positions, frame, present[frame], matches, *state, track_ids[frame])
        frame += 1
    return track_ids


def _merge_body_ids(positions: np.ndarray, body_ids: np.ndarray) -> np.ndarray:
    """Use a sensor's body ids as tracks, merging an id that starts where an earlier one ended."""
    track_ids = np.full(body_ids.shape, -1, np.int32)
    velocity = np.zeros(positions.shape[3])
    track_ends: list[tuple[int, int]] = []  # each track's last frame and slot
    for body_id in dict.fromkeys(body_ids[body_ids >= 0].tolist()):  # in order of appearance
        frames, slots = np.nonzero(body_ids == body_id)
        start = positions[frames[0], slots[0]]
        costs = [
            _compute_match_cost(positions[frame, slot], velocity, max(frames[0] - frame, 1), start)
            if frames[0] + _MAX_ID_OVERLAP_FRAMES > frame < frames[-1]
            else _NO_MATCH_COST
            for frame, slot in track_ends
        ]
        if min(costs, default=_NO_MATCH_COST) < _NO_MATCH_COST:
            track_id = int(np.argmin(costs))
            track_ids[frames[0] :][track_ids[frames[0] :] == track_id] = -1
            track_ends[track_id] = (frames[-1], slots[-1])
        else:
            track_id = len(track_ends)
            track_ends.append((frames[-1], slots[-1]))
        track_ids[frames, slots] = track_id
    return track_ids
