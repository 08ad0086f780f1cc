"""The tiles of a frame in which the person detector searches."""

import math
from collections.abc import Iterator
from itertools import cycle, islice, product

import numpy as np

from pipeline.poses.estimators.blazepose import Region

_TILE_SCALES = (0.7, 0.4)  # of the frame's shorter side
_MIN_CROWD_FRAME_SIDE = 448  # twice the detector's input; smaller frames get no sweeps
_CROWD_SWEEP_COUNT = 3
_CROWD_TIMEOUT_SECONDS = 5  # with fewer than two persons
_LOST_TRACK_SECONDS = 2  # for which the region of a lost track is searched


def _list_tiles(size: tuple[int, int], side: float) -> list[Region]:
    """Cover the frame with squares that overlap by at least a quarter, the central ones first."""
    counts = [max(math.ceil((extent / side - 1) / 0.75), 0) + 1 for extent in size]
    axes = [
        np.linspace(side / 2, extent - side / 2, count) if count > 1 else [extent / 2]
        for extent, count in zip(size, counts, strict=True)
    ]
    centers = sorted(
        (complex(*xy) for xy in product(*axes)), key=lambda c: abs(2 * c - complex(*size))
    )
    return [Region(center, -0.5j * side) for center in centers]


def schedule_tiles(size: tuple[int, int]) -> Iterator[Region]:
    """Alternate between the whole frame and tiles of two smaller sizes."""
    sides = max(size), *(scale * min(size) for scale in _TILE_SCALES)
    scales = [cycle(_list_tiles(size, side)) for side in sides]
    return (next(scales[index]) for index in cycle((0, 1, 1, 2)))


class CrowdSchedule:
    """The tiles to search for further persons.

    The first person starts a sweep of the frame, or two in a file, and each higher person count
    starts _CROWD_SWEEP_COUNT. In live video, counts above two add at most one sweep, and the sweeps
    pause while it has a single person, so that a brief false detection does not cost seconds.
    """

    def __init__(self, size: tuple[int, int], is_live: bool) -> None:
        self._sweep = [tile for s in _TILE_SCALES for tile in _list_tiles(size, s * min(size))]
        self._tiles, self._tiles_per_frame = cycle(self._sweep), 1 if is_live else 2
        self._is_live, self._is_enabled = is_live, max(size) > _MIN_CROWD_FRAME_SIDE
        self._remaining_count = self._peak_person_count = 0
        self._crowd_time = -math.inf  # of the latest frame with several persons
        self._lost_regions: list[tuple[float, Region]] = []  # with the time of the loss

    def add_lost_region(self, region: Region, timestamp: float) -> None:
        self._lost_regions.append((timestamp, Region(region.center, -1j * abs(region.up))))

    def select_tiles(self, person_count: int, timestamp: float, is_due: bool) -> list[Region]:
        """`is_due` is whether the frame is one of the periodic searches."""
        min_time = timestamp - _LOST_TRACK_SECONDS
        self._lost_regions = [entry for entry in self._lost_regions if entry[0] >= min_time]
        if not self._is_enabled:
            return []
        if person_count > 1:
            self._crowd_time = timestamp
        elif self.is_crowd and timestamp > self._crowd_time + _CROWD_TIMEOUT_SECONDS:
            self._peak_person_count, self._remaining_count = 1, 0
        if person_count > self._peak_person_count:
            was_live_crowd, self._peak_person_count = self._is_live and self.is_crowd, person_count
            is_brief = was_live_crowd or not self.is_crowd
            sweep_count = self._tiles_per_frame if is_brief else _CROWD_SWEEP_COUNT
            self._remaining_count = max(self._remaining_count, sweep_count * len(self._sweep))
        is_paused = self._is_live and self.is_crowd and person_count < 2
        count = 0 if is_paused else min(self._tiles_per_frame, self._remaining_count)
        self._remaining_count -= count
        lost_regions = self._lost_regions if is_due and self.is_crowd else []
        return [*(region for _, region in lost_regions), *islice(self._tiles, count)]

    @property
    def is_crowd(self) -> bool:
        return self._peak_person_count > 1
