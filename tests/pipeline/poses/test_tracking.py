import numpy as np
import pytest

from pipeline.poses.formats.reader import read_poses
from pipeline.poses.layouts import JOLO14
from pipeline.poses.sequence import PoseSequence
from pipeline.poses.track_selection import TrackedPoses
from tests.helpers import create_kinect_body, create_standing_poses, format_ntu_skeleton

BODY_ID = 72057594037931101  # BODY_ID and BODY_ID + 1 are equal as float64


def track_persons(poses):
    tracked = TrackedPoses.from_poses(poses)
    return tracked.select_tracks(slice(None), tracked.select_valid_tracks(slice(None))).positions


def create_walking_poses(start_x, end_x, frame_count=60, scale=1):
    offsets = np.linspace((start_x, 0), (end_x, 0), frame_count, dtype="f4")
    return create_standing_poses(frame_count, 0, 100, scale) + offsets[:, None, None]


def shuffle_slots(*persons):
    keypoints = np.concatenate(persons, axis=1)
    rng = np.random.default_rng(0)
    return PoseSequence(JOLO14, np.stack([rng.permutation(frame) for frame in keypoints]))


def assert_same_persons(actual, *expected):
    assert actual.shape[1] == len(expected)
    for person in expected:
        assert any(
            np.array_equal(actual[:, [m]], person, equal_nan=True) for m in range(len(expected))
        )


def test_tracks_keep_identity_across_slot_swaps_and_crossing_paths():
    persons = create_walking_poses(50, 350), create_walking_poses(352, 52)
    assert_same_persons(track_persons(shuffle_slots(*persons)), *persons)


def test_track_continues_across_a_gap_without_interpolation():
    first, second = create_walking_poses(50, 110), create_walking_poses(300, 300)
    first[20:30] = np.nan
    assert_same_persons(track_persons(shuffle_slots(first, second)), first, second)


def test_distant_detection_starts_a_new_track():
    exiting, entering = create_walking_poses(50, 60), create_walking_poses(400, 410)
    exiting[30:], entering[:30] = np.nan, np.nan
    assert_same_persons(track_persons(shuffle_slots(exiting, entering)), exiting, entering)


def test_short_partial_and_small_tracks_are_dropped():
    person, short, partial = (create_walking_poses(*x) for x in ((50, 90), (300, 300), (500, 500)))
    short[3:], partial[:, :, 3:] = np.nan, np.nan
    small = create_walking_poses(700, 700, scale=0.1)
    assert_same_persons(track_persons(shuffle_slots(person, short, partial, small)), person)


def test_single_track_is_never_dropped():
    fragment = create_walking_poses(50, 50)
    fragment[1:], fragment[:, :, 1:] = np.nan, np.nan
    assert_same_persons(track_persons(PoseSequence(JOLO14, fragment)), fragment)


def test_tracks_are_sorted_by_motion():
    persons = [create_walking_poses(*x) for x in ((900, 900), (50, 150), (400, 440))]
    actual = track_persons(shuffle_slots(*persons))
    assert np.array_equal(actual, np.concatenate([persons[1], persons[2], persons[0]], axis=1))


def track_ntu_persons(directory, frames):
    (path := directory / "a.skeleton").write_text(format_ntu_skeleton(frames))
    return track_persons(read_poses(path))


def test_ntu_tracks_follow_body_ids_and_keep_frame_indices(tmp_path):
    frames = [
        [(BODY_ID, create_kinect_body(t)), (BODY_ID + 1, create_kinect_body(t, 0.2, 0.05))]
        for t in range(40)
    ]
    frames[:10] = [[]] * 10
    for bodies in frames[1::2]:
        bodies.reverse()
    actual = track_ntu_persons(tmp_path, frames)
    assert actual.shape == (40, 2, 25, 3) and np.isnan(actual[:10]).all()
    assert actual[10:, 0] == pytest.approx(
        np.array([create_kinect_body(t) for t in range(10, 40)]), abs=1e-4
    )


@pytest.mark.parametrize("gap", [-2, 0, 15])
def test_ntu_track_is_merged_across_a_body_id_change(tmp_path, gap):
    frames = [[(BODY_ID + 2, create_kinect_body(t, 1.5))] for t in range(60)]
    for t in range(60):
        if t < 25:
            frames[t].append((BODY_ID, create_kinect_body(t)))
        if t >= 25 + gap:
            frames[t].append((BODY_ID + 1, create_kinect_body(t)))
    actual = track_ntu_persons(tmp_path, frames)
    assert actual.shape[1] == 2
    assert np.isnan(actual[..., 0, 0]).sum() == max(gap, 0)


@pytest.mark.parametrize(
    "create_spurious_body",
    [
        lambda t: create_kinect_body(0, 1.5),
        lambda t: create_kinect_body(t, 1.5, 0.01) * (1, 0.2, 1),
    ],
    ids=["static", "wide"],
)
def test_spurious_ntu_bodies_are_dropped(tmp_path, create_spurious_body):
    frames = [
        [(BODY_ID, create_spurious_body(t)), (BODY_ID + 1, create_kinect_body(t))]
        for t in range(40)
    ]
    actual = track_ntu_persons(tmp_path, frames)
    assert actual.shape[1] == 1 and actual[0, 0] == pytest.approx(create_kinect_body(0), abs=1e-4)


def test_nearly_static_ntu_person_is_kept(tmp_path):
    frames = [
        [(BODY_ID, create_kinect_body(t, 1.5, 0.015)), (BODY_ID + 1, create_kinect_body(t))]
        for t in range(40)
    ]
    assert track_ntu_persons(tmp_path, frames).shape[1] == 2


def test_track_survives_an_occlusion_by_a_crossing_person():
    first, second = create_walking_poses(50, 350), create_walking_poses(352, 52, scale=1.1)
    first[24:36] = np.nan
    assert_same_persons(track_persons(shuffle_slots(first, second)), first, second)


def test_ten_persons_keep_their_tracks_through_missed_detections():
    persons = [create_walking_poses(70 * index, 70 * index + 120) for index in range(10)]
    for index, person in enumerate(persons):
        person[3 + 4 * index : 13 + 4 * index] = np.nan
    assert_same_persons(track_persons(shuffle_slots(*persons)), *persons)


def test_small_track_in_a_group_is_kept_after_the_two_main_ones():
    persons = [create_walking_poses(*x) for x in ((50, 150), (300, 300))]
    persons.append(create_walking_poses(500, 620, scale=0.2))
    persons[1][:20], persons[2][:25] = np.nan, np.nan
    actual = track_persons(shuffle_slots(*persons))
    assert np.array_equal(actual, np.concatenate(persons, axis=1), equal_nan=True)
