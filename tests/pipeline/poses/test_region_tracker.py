"""The search and tracking logic, with networks that know where the persons are."""

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")

from pipeline.poses.estimators.blazepose import BlazePose, Landmarks, Region
from pipeline.poses.estimators.region_tracker import RegionTracker
from pipeline.poses.estimators.search_schedule import CrowdSchedule

JOINT_OFFSETS = np.linspace(-15j, 15j, 33)


class FakeNetworks:
    """An image is a list of (center, whether the face is visible), for persons 40 px high."""

    def mask_image(self, persons, points, margin):
        radius = (0.5 + margin) * abs(points[-1] - points[0])
        return [person for person in persons if abs(person[0] - points.mean()) < radius]

    def detect_persons(self, persons, tile, min_score):
        radius = abs(tile.up)
        return [
            Region(center, -20j)
            for center, has_face in persons
            if has_face and radius < 100 and abs(center - tile.center) < radius
        ]

    def locate_joints(self, persons, region):
        centers = [c for c, _ in persons if abs(c - region.center) < 10 and abs(region.up) < 30]
        center = centers[0] if centers else region.center
        return Landmarks(center + JOINT_OFFSETS, np.ones(33), len(centers), Region(center, -20j))


def track_centers(frames, max_person_count=10, size=(320, 240), is_live=False):
    tracker = RegionTracker(FakeNetworks(), size, max_person_count, False, is_live)
    poses = [tracker.add_frame(frame.copy, index / 30) for index, frame in enumerate(frames)]
    return [{pose.region.center for pose in frame_poses} for frame_poses in poses], poses


def test_a_small_person_is_found_in_a_tile_and_tracked_backward_and_over_a_gap():
    frames = [[(60 + 2 * i + 60j, 10 <= i < 26)] if i not in (30, 31) else [] for i in range(40)]
    assert track_centers(frames)[0] == [{center for center, _ in frame} for frame in frames]


@pytest.mark.parametrize("max_person_count", [2, 10])
def test_further_persons_are_found_once_each_up_to_the_limit(max_person_count):
    frames = [[(x + 120j, True) for x in (60, 160, 260)]] * 80
    centers, poses = track_centers(frames, max_person_count)
    assert set(map(len, centers)) == set(map(len, poses)) == {min(max_person_count, 3)}


@pytest.mark.parametrize("expects_person", [False, True])
def test_a_pose_that_follows_its_region_counts_only_if_a_person_is_expected(expects_person):
    networks = FakeNetworks()
    networks.locate_joints = lambda _, region: Landmarks(
        region.to_frame(0.5 + 0.5j + JOINT_OFFSETS / 40), np.ones(33), 1, region
    )
    tracker = RegionTracker(networks, (320, 240), 10, expects_person)
    assert len(tracker.add_frame(list, 0)) == expects_person


def test_a_crop_maps_back_to_the_frame_under_rotation():
    image = np.zeros((100, 100, 3), np.uint8)
    image[30, 70] = 255  # above and to the right of the center
    region = Region(50 + 50j, 40 + 0j)  # whose top is at the right
    row, column = np.unravel_index(region.crop(image, 160)[..., 0].argmax(), (160, 160))
    assert max(row, column) < 80
    assert region.to_frame((column + 0.5 + 1j * (row + 0.5)) / 160) == pytest.approx(
        70 + 30j, abs=0.5
    )


def test_ten_persons_in_a_large_frame_are_found_within_a_second():
    centers = {complex(x, y) for x in (70, 190, 310, 430, 550) for y in (110, 370)}
    frames = [[(center, True) for center in centers]] * 30
    assert track_centers(frames, size=(640, 480))[0] == [centers] * 30
    assert set(map(len, track_centers(frames, 4, (640, 480))[0])) == {4}


def test_an_occluded_person_in_live_video_is_found_at_the_next_periodic_search():
    frames = [[(100 + 100j, True), (540 + 380j, True)]] * 200
    frames[150:170] = [[(100 + 100j, True)]] * 20
    centers, _ = track_centers(frames, size=(640, 480), is_live=True)
    assert set(map(len, centers[100:150] + centers[178:])) == {2}


@pytest.mark.parametrize(("presence", "drift"), [(0.85, 0), (1, 1.2)])
@pytest.mark.parametrize(
    ("size", "confident_count", "expected_count"),
    [((640, 480), 2, 3), ((640, 480), 1, 1), ((320, 240), 2, 2)],
)
def test_an_uncertain_pose_is_accepted_only_in_a_crowd_in_a_large_frame(
    presence, drift, size, confident_count, expected_count
):
    uncertain_center = 260 + 120j

    class UncertainNetworks(FakeNetworks):
        def locate_joints(self, persons, region):
            pose = super().locate_joints(persons, region)
            if pose.region.center != uncertain_center:
                return pose
            offset = drift * (region.center - uncertain_center)
            return pose._replace(points=pose.points + offset, presence=presence)

    centers = [uncertain_center, 60 + 120j, 160 + 120j][: confident_count + 1]
    persons = [(center, True) for center in centers]
    tracker = RegionTracker(UncertainNetworks(), size, 10, False)
    poses = [tracker.add_frame(persons.copy, index / 30) for index in range(80)]
    assert set(map(len, poses)) == {expected_count}


def test_a_second_person_who_faces_away_during_the_first_sweep_is_found_in_the_next():
    frames = [[(320 + 240j, True), (60 + 60j, index > 12)] for index in range(30)]
    assert set(map(len, track_centers(frames, size=(640, 480))[0])) == {2}


def test_the_search_for_further_persons_ends():
    networks, tiles = FakeNetworks(), []
    detect_persons = networks.detect_persons
    networks.detect_persons = lambda *args: tiles.append(args[1]) or detect_persons(*args)
    tracker = RegionTracker(networks, (640, 480), 10, False, is_live=True)
    for index in range(300):
        if index == 150:
            tiles.clear()
        poses = tracker.add_frame(lambda: [(100 + 100j, True), (540 + 380j, True)], index / 30)
    assert len(poses) == 2 and len(tiles) <= 20  # four periodic searches per second


def test_live_sweeps_pause_when_a_second_person_disappears():
    def count_tiles(is_live):
        schedule = CrowdSchedule((640, 480), is_live)
        return [len(schedule.select_tiles(count, 0, False)) for count in (1, 2, 1, 1, 2)]

    assert count_tiles(True) == [1, 1, 0, 0, 1] and count_tiles(False) == [2] * 5


def test_a_later_person_in_a_live_crowd_adds_one_sweep():
    schedule = CrowdSchedule((640, 480), is_live=True)
    first, crowd, later = (
        sum(len(schedule.select_tiles(count, 0, False)) for _ in range(200)) for count in (1, 2, 3)
    )
    assert first == later == crowd / 3 > 0


def test_the_weaker_tests_of_a_crowd_end_five_seconds_after_it():
    schedule, states = CrowdSchedule((640, 480), is_live=True), []
    for count, timestamp in ((2, 0), (1, 4.9), (1, 5.1), (2, 6)):
        schedule.select_tiles(count, timestamp, False)
        states.append(schedule.is_crowd)
    assert states == [True, True, False, True]


def test_a_person_whom_a_neighbor_confuses_is_found_and_tracked_with_the_neighbor_masked():
    class ConfusedNetworks(FakeNetworks):
        def locate_joints(self, persons, region):
            pose = super().locate_joints(persons, region)
            is_confused = pose.region.center == 540 + 380j and len(persons) > 1
            return pose._replace(presence=0) if is_confused else pose

    persons = [(60 + 60j, True), (160 + 60j, True), (540 + 380j, True)]
    tracker = RegionTracker(ConfusedNetworks(), (640, 480), 10, False)
    poses = [tracker.add_frame(persons.copy, index / 30) for index in range(40)]
    assert set(map(len, poses)) == {3}


def test_a_mask_keeps_the_box_of_the_points_and_its_margin():
    masked = BlazePose.mask_image(np.ones((50, 60, 3)), np.array([2 + 20j, 22 + 30j]), 0.25)
    assert masked[15:35, :27].all() and masked.sum() == 20 * 27 * 3


@pytest.mark.parametrize(("up", "expected_count"), [(13, 1), (20, 2), (-13j, 2)])
def test_a_small_horizontal_pose_beside_a_person_is_rejected(up, expected_count):
    class RotatedNetworks(FakeNetworks):
        def locate_joints(self, persons, region):
            pose = super().locate_joints(persons, region)
            center = pose.region.center
            return pose._replace(region=Region(center, up if center == 260 + 120j else -27j))

    tracker = RegionTracker(RotatedNetworks(), (320, 240), 10, False)
    for index in range(240):
        persons = [(60 + 120j, True), (260 + 120j, index > 40)]
        poses = tracker.add_frame(persons.copy, index / 30)
    assert [pose.region.center for pose in poses] == [60 + 120j, 260 + 120j][:expected_count]
