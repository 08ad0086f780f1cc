"""Search for persons with BlazePose's detector, and tracking of their regions between frames.

The detector finds only persons whose face is large in its input, whereas the landmark network keeps
a small or averted person once it has their region. So the search also covers enlarged tiles, and
each person that it finds is tracked backward as well as forward. That search takes seconds to cover
a large frame, so `CrowdSchedule` adds tiles when further persons are likely.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import cv2
import numpy as np

from pipeline.poses.estimators.blazepose import BlazePose, Landmarks, Region
from pipeline.poses.estimators.search_schedule import CrowdSchedule, schedule_tiles

# Beside a tracked person, a weak detection is usually a part of that person or the background.
_MIN_FIRST_DETECTION_SCORE, _MIN_FURTHER_DETECTION_SCORE = 0.2, 0.5
_MIN_INITIAL_PRESENCE = 0.97
_REFINEMENT_PRESENCES = (0.3, 0.7)  # that a candidate needs for its second and third pass
_MIN_TRACKED_PRESENCE = 0.5
_MAX_CANDIDATE_COUNT = 3  # per search
_SEARCH_INTERVAL_SECONDS = 0.25  # while a person is tracked; otherwise every frame is searched
_MAX_MISSED_FRAME_COUNT = 4  # consecutive frames in which a lost region is tried again
_MAX_HISTORY_PIXELS = 100_000_000  # 48 frames of 1080p
_MAX_HISTORY_FRAME_COUNT = 90
_MIN_REGION_RADIUS = 12  # pixels
_STABLE_DISTANCE, _SWEEP_STABLE_DISTANCE, _DUPLICATE_DISTANCE = 0.09, 0.13, 0.17  # in region radii
# In a crowd, other persons in the crop lower a person's presence and destabilize the joints.
_MIN_CROWD_PRESENCE, _CROWD_STABLE_DISTANCE = 0.8, 0.25
# The margins outside which those persons are masked, as fractions of a tile's and a pose's size.
_TILE_MARGIN, _POSE_MARGIN = 0.075, 0.3
_MIN_UPRIGHT_COSINE = 0.7
_MIN_ROTATED_SIZE_RATIO = 0.5  # of a further person who is not upright, to a tracked one
# (offset, rotation and scale), as multipliers of a region's `up` vector
_REGION_PERTURBATIONS = ((0.15j, 1 + 0.45j), (-0.15j, 1 - 0.45j))
_CORNERS = np.array([0, 1 + 1j])  # of a region
_BODY_JOINTS = [0, 11, 12, 13, 14, 15, 16, 23, 24, 25, 26, 27, 28]


@dataclass
class _Track:
    pose: Landmarks  # the latest valid one
    is_from_sweep: bool  # whether a tile of CrowdSchedule found it
    missed_frame_count: int = 0


@dataclass
class _PastFrame:
    load_image: Callable[[], np.ndarray]
    poses: list[Landmarks] = field(default_factory=list)


def equalize_contrast(image: np.ndarray) -> np.ndarray:
    lab = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2LAB)
    lab[..., 0] = cv2.createCLAHE(3, (2, 2)).apply(lab[..., 0])
    return cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)


def _measure_distance(pose: Landmarks, other: Landmarks) -> float:
    """Return the upper quartile of each body joint's distance to `other`'s nearest joint.

    It is in radii of `other`'s region, and ignores a swap of left and right.
    """
    distances = np.abs(pose.points[_BODY_JOINTS, None] - other.points).min(axis=1)
    return float(np.quantile(distances, 0.75)) / abs(other.region.up)


def _is_duplicate(pose: Landmarks, others: list[Landmarks], is_from_sweep: bool) -> bool:
    """Legs that are out of view can extend over a further person, so those compare noses."""
    if is_from_sweep:
        return any(
            abs(pose.points[0] - other.points[0])
            < _DUPLICATE_DISTANCE * max(abs(pose.region.up), abs(other.region.up))
            for other in others
        )
    return any(_measure_distance(pose, other) < _DUPLICATE_DISTANCE for other in others)


def _is_implausibly_rotated(pose: Landmarks, others: list[Landmarks], is_from_sweep: bool) -> bool:
    """Part of a person in a small tile, and clothes on a desk, give stable but rotated poses."""
    radius = abs(pose.region.up)
    is_small = any(radius < _MIN_ROTATED_SIZE_RATIO * abs(other.region.up) for other in others)
    return (is_from_sweep or is_small) and -pose.region.up.imag < _MIN_UPRIGHT_COSINE * radius


def _is_same_region(region: Region, tracked: Region, is_from_sweep: bool) -> bool:
    radius = min(abs(region.up), abs(tracked.up)) if is_from_sweep else abs(tracked.up)
    return abs(region.center - tracked.center) <= 0.3 * radius


class RegionTracker:
    """A new person must have a stable pose, except for the first one if `expects_person`."""

    def __init__(
        self,
        networks: BlazePose,
        size: tuple[int, int],
        max_person_count: int,
        expects_person: bool,
        is_live: bool = False,
    ) -> None:
        self._expects_person, self._is_live = expects_person, is_live
        self._networks, self._size, self._max_person_count = networks, size, max_person_count
        self._tiles, self._next_search_time = schedule_tiles(size), -math.inf
        self._tracks: list[_Track] = []
        history_length = min(_MAX_HISTORY_PIXELS // math.prod(size), _MAX_HISTORY_FRAME_COUNT)
        self._history: deque[_PastFrame] = deque(maxlen=0 if is_live else history_length)
        self._crowd = CrowdSchedule(size, is_live)

    def add_frame(self, load_image: Callable[[], np.ndarray], timestamp: float) -> list[Landmarks]:
        """Return the frame's poses. Later calls append the persons that they track backward."""
        image, frame = load_image(), _PastFrame(load_image)
        previous_tracks, self._tracks = self._tracks, []
        for track in previous_tracks:
            if self._advance(track, image, frame.poses):
                self._tracks.append(track)
            else:
                self._crowd.add_lost_region(track.pose.region, timestamp)
        is_search_due = not frame.poses or timestamp >= self._next_search_time
        if is_search_due and len(self._tracks) < self._max_person_count:
            self._next_search_time = timestamp + _SEARCH_INTERVAL_SECONDS
            self._search_tile(image, next(self._tiles), frame.poses)
        tiles = self._crowd.select_tiles(len(frame.poses), timestamp, is_search_due)
        for tile in tiles if frame.poses else ():
            if len(self._tracks) < self._max_person_count:
                self._search_tile(image, tile, frame.poses, is_from_sweep=True)
        self._history.appendleft(frame)
        return frame.poses

    def _advance(self, track: _Track, image: np.ndarray, poses: list[Landmarks]) -> bool:
        """Append the track's pose in `image` to `poses`. Return whether the track continues."""
        networks, previous = self._networks, track.pose
        pose = networks.locate_joints(image, previous.region)
        if self._crowd.is_crowd and pose.presence < _MIN_CROWD_PRESENCE:
            points = previous.points[previous.visibility > 0.5]
            if len(points) > 3:
                masked_image = networks.mask_image(image, points, _POSE_MARGIN)
                retry = networks.locate_joints(masked_image, previous.region)
                pose = max(pose, retry, key=lambda candidate: candidate.presence)
        if not self._is_valid(pose, _MIN_TRACKED_PRESENCE):
            track.missed_frame_count += 1
            return track.missed_frame_count <= _MAX_MISSED_FRAME_COUNT
        track.pose, track.missed_frame_count = pose, 0
        return self._add_pose(pose, poses, track.is_from_sweep)

    def _is_valid(self, pose: Landmarks, min_presence: float) -> bool:
        radius = abs(pose.region.up)
        return pose.presence >= min_presence and _MIN_REGION_RADIUS < radius < 6 * max(self._size)

    def _search_tile(
        self, image: np.ndarray, tile: Region, poses: list[Landmarks], is_from_sweep: bool = False
    ) -> None:
        """`is_from_sweep` is whether the tile is from the crowd schedule."""
        is_crowd = is_from_sweep and self._crowd.is_crowd
        is_likely = is_crowd or not poses
        min_score = _MIN_FIRST_DETECTION_SCORE if is_likely else _MIN_FURTHER_DETECTION_SCORE
        min_initial_presence = _MIN_INITIAL_PRESENCE
        max_distance = _SWEEP_STABLE_DISTANCE if is_from_sweep else _STABLE_DISTANCE
        if is_crowd:
            min_initial_presence, max_distance = _MIN_CROWD_PRESENCE, _CROWD_STABLE_DISTANCE
            image = self._networks.mask_image(image, tile.to_frame(_CORNERS), _TILE_MARGIN)
        detections = self._networks.detect_persons(image, tile, min_score)
        regions = [
            region
            for region in detections
            if not any(_is_same_region(region, pose.region, is_from_sweep) for pose in poses)
        ]
        # The landmark network often converges on a person with no visible face. If the tile has a
        # tracked person, it usually converges on that one, which live video has no time for.
        if is_likely and not (self._is_live and len(regions) < len(detections)):
            regions.append(tile)
        for region in regions[:_MAX_CANDIDATE_COUNT]:
            pose = self._networks.locate_joints(image, region)
            # Further passes on the fitted region improve the pose, and reject false detections.
            for min_presence in _REFINEMENT_PRESENCES:
                if not self._is_valid(pose, min_presence) or _is_duplicate(
                    pose, poses, is_from_sweep
                ):
                    break
                pose = self._networks.locate_joints(image, pose.region)
            else:
                if _is_implausibly_rotated(pose, poses, is_from_sweep):
                    continue
                is_person = self._is_valid(pose, min_initial_presence) and (
                    (self._expects_person and not poses)
                    or self._is_stable(image, pose, max_distance)
                )
                if is_person and self._add_pose(pose, poses, is_from_sweep):
                    self._tracks.append(_Track(pose, is_from_sweep))
                    self._track_backward(_Track(pose, is_from_sweep))

    def _is_stable(self, image: np.ndarray, pose: Landmarks, max_distance: float) -> bool:
        """A person's joints stay in place if the region moves. Those on a background follow it."""
        center, up = pose.region
        regions = (Region(center + a * up, b * up) for a, b in _REGION_PERTURBATIONS)
        others = (self._networks.locate_joints(image, region) for region in regions)
        return all(
            other.presence >= _MIN_TRACKED_PRESENCE
            and _measure_distance(other, pose) < max_distance
            for other in others
        )

    def _add_pose(self, pose: Landmarks, poses: list[Landmarks], is_from_sweep: bool) -> bool:
        is_added = len(poses) < self._max_person_count and not _is_duplicate(
            pose, poses, is_from_sweep
        )
        if is_added:
            poses.append(pose)
        return is_added

    def _track_backward(self, track: _Track) -> None:
        for frame in self._history:
            if not self._advance(track, frame.load_image(), frame.poses):
                return
