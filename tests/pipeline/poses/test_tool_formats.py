"""The outputs of pose estimation tools, generated from known joint positions."""

import pickle
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import JoloError, NoPersonError
from pipeline.poses.formats.options import PoseReadOptions
from pipeline.poses.formats.reader import read_poses
from pipeline.poses.layouts import LAYOUTS, Layout
from tests.pipeline.poses.test_formats import create_detections, write_json

OPTIONS = PoseReadOptions(name="clip")
MOUSE = Layout("mouse", ("snout", "left_paw", "tail"), (0, 0, 0))
FRAME_SCALE = (400, 400, 1)


def create_frames(joint_count):
    """Return (4, joints, 3), with no person in frame 1."""
    frames = create_detections(joint_count, 4)
    frames[1] = np.nan
    return frames


def list_present(frames):
    return [(index, frame) for index, frame in enumerate(frames) if not np.isnan(frame).all()]


def assert_poses_equal(poses, frames):
    """`frames` is (frames, [persons,] joints, xy or xy and score)."""
    frames = frames[:, None] if frames.ndim == 3 else frames
    np.testing.assert_allclose(poses.keypoints, frames[..., :2], atol=1e-4)
    if frames.shape[3] == 2:
        assert poses.scores is None
    else:
        is_present = ~np.isnan(frames[..., 0])
        np.testing.assert_allclose(poses.scores[is_present], frames[is_present, 2], atol=1e-4)


def write_labels(directory, frames, trailer=(), name="clip"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, frame in list_present(frames):
        low, high = frame[:, :2].min(axis=0), frame[:, :2].max(axis=0)
        values = (0, *(low + high) / 2, *(high - low), *frame.ravel(), *trailer)
        (directory / f"{name}_{index + 1}.txt").write_text(
            " ".join(f"{v:g}" for v in values) + "\n"
        )
    return directory


def write_rows(path, rows, delimiter=",", decimal=".", line_ending="\n", prefix=""):
    def format_cell(cell):
        return cell if isinstance(cell, str) else f"{cell}".replace(".", decimal).replace("nan", "")

    lines = [delimiter.join(map(format_cell, row)) for row in rows]
    path.write_bytes((prefix + line_ending.join(lines) + line_ending).encode())
    return path


def create_landmarks():
    """Return normalized (4, 33, 4): x, y, a signed z and the visibility."""
    frames = create_frames(33) / FRAME_SCALE
    return np.insert(frames, 2, frames[..., 0] - 0.5, axis=-1)


def create_landmark_rows(template="{field}{index}", first_number=0):
    names = [n.replace("big_toe", "foot_index") for n in LAYOUTS["mediapipe33"].joints]
    names[9:11] = "mouth_left", "mouth_right"
    header = [
        template.format(field=field, index=index + first_number, name=name.upper())
        for index, name in enumerate(names)
        for field in ("x", "y", "z", "visibility")
    ]
    rows = [[i + first_number, *row.ravel()] for i, row in enumerate(create_landmarks())]
    return [["frame", *header], *rows]


def create_deeplabcut_rows(frames, individuals=()):
    """`frames` is (frames, individuals, 3, 3) in MOUSE's order. The file has the reverse order."""
    columns = [
        (individual, joint, field)
        for individual in individuals or [""]
        for joint in MOUSE.joints[::-1]
        for field in ("x", "y", "likelihood")
    ]
    unique_values = [7, 7, 1] * bool(individuals)
    columns += [("single", "food", field) for field in ("x", "y", "likelihood") if individuals]
    levels = zip(("individuals", "bodyparts", "coords"), zip(*columns, strict=True), strict=True)
    header = [[name, *cells] for name, cells in levels if any(cells)]
    rows = [[i, *frame[:, ::-1].ravel(), *unique_values] for i, frame in enumerate(frames)]
    return [["scorer", *["DLC_resnet50"] * len(columns)], *header, *rows]


@pytest.mark.parametrize("layout", [None, "body25", "halpe26", "openpose18"])
@pytest.mark.parametrize("trailer", [(), (0.9,), (3,), (0.9, 3)])
@pytest.mark.parametrize("channel_count", [2, 3])
def test_ultralytics_line_variants_give_the_same_joints(tmp_path, channel_count, trailer, layout):
    frames = (create_frames(17) / FRAME_SCALE)[..., :channel_count]
    write_labels(tmp_path, frames, trailer)
    write_labels(tmp_path, frames / 2, trailer, name="clip_1")
    poses = read_poses(tmp_path, PoseReadOptions(LAYOUTS.get(layout), name="clip"))
    assert_poses_equal(poses, frames)
    assert (poses.layout.name, poses.frame_size) == ("coco17", (1, 1)) and poses.omits_empty_frames


def test_ultralytics_numbers_frames_from_one_and_tolerates_appended_runs(tmp_path):
    frames = create_frames(3)[1:] / FRAME_SCALE
    write_labels(tmp_path, frames)
    (tmp_path / "clip_2.txt").write_text((tmp_path / "clip_2.txt").read_text() * 2)
    assert_poses_equal(read_poses(tmp_path, PoseReadOptions(MOUSE)), frames)
    with pytest.raises(JoloError, match=r"lines have 14 values.*--layout"):
        read_poses(tmp_path)


def create_mmpose_instances(frame):
    instance = {"keypoints": frame[:, :2].tolist(), "keypoint_scores": frame[:, 2].tolist()}
    return [] if np.isnan(frame).all() else [instance]


def write_mmpose(path, frames, first_number=0, meta_info=None):
    entries = [
        {"frame_id": number, "instances": create_mmpose_instances(frame)}
        for number, frame in enumerate(frames, first_number)
    ]
    content = {"meta_info": meta_info, "instance_info": entries} if meta_info else entries
    return write_json(path, content)


@pytest.mark.parametrize(("joint_count", "body_count"), [(17, 17), (26, 26), (133, 17), (136, 26)])
def test_mmpose_inferencer_demo_and_image_outputs_agree(tmp_path, joint_count, body_count):
    frames = create_frames(joint_count)
    for index, frame in enumerate(frames):
        write_json(tmp_path / f"images/{index + 1:04}.json", create_mmpose_instances(frame))
    for path in (
        write_mmpose(tmp_path / "clip.json", frames),
        write_mmpose(tmp_path / "results_clip.json", frames, 1, {"dataset_name": "coco"}),
        tmp_path / "images",
    ):
        assert_poses_equal(poses := read_poses(path, OPTIONS), frames[:, :body_count])
        assert not poses.omits_empty_frames


def test_mmpose_animal_skeleton_is_not_read_as_coco(tmp_path):
    meta_info = {"keypoint_id2name": {"0": "L_Eye"}}
    with pytest.raises(JoloError, match="joint 0 is 'L_Eye'"):
        read_poses(write_mmpose(tmp_path / "a.json", create_frames(17), 1, meta_info))


@pytest.mark.parametrize("template", ["clip_{0:06}.json", "image{0}b_{0:06}.json"])
def test_pose2sim_directory_of_a_video_or_of_images(tmp_path, template):
    frames = create_frames(26)
    for index, frame in enumerate(frames):
        person = {"person_id": [-1], "pose_keypoints_2d": frame.ravel().tolist()}
        write_json(tmp_path / template.format(index), {"version": 1.3, "people": [person]})
    assert_poses_equal(poses := read_poses(tmp_path, OPTIONS), frames)
    assert poses.layout.name == "halpe26" and not poses.omits_empty_frames


@pytest.mark.parametrize("keys", [("bodies", "joints"), ("people", "pose_keypoints_2d")])
def test_alphapose_keyed_file_and_sep_json_agree(tmp_path, keys):
    frames, content = create_frames(18)[1:], {}
    for index, frame in list_present(frames):
        entry = {"version": "AlphaPose v0.3", keys[0]: [{keys[1]: frame.ravel().tolist()}]}
        content[f"{index}.jpg"] = entry
        write_json(tmp_path / f"sep-json/{index}.json", entry)
    for path in (write_json(tmp_path / "a.json", content), tmp_path / "sep-json"):
        assert_poses_equal(poses := read_poses(path, OPTIONS), frames)
        assert poses.layout.name == "openpose18" and poses.omits_empty_frames


@pytest.mark.parametrize("content", [[], {}, [{"frame_id": 0, "instances": []}]])
def test_json_without_detections_has_no_person(tmp_path, content):
    with pytest.raises(NoPersonError):
        read_poses(write_json(tmp_path / "a.json", content))


def test_compressed_pickle_keeps_empty_frames_and_applies_anno_inds(tmp_path):
    rows = create_detections(17, 4)
    clip = {
        "frame_dir": "clip", "total_frames": 4, "img_shape": (240, 320), "keypoint": rows,
        "frame_inds": np.int16([0, 2, 2, 3]), "anno_inds": np.array([True, True, True, False]),
    }  # fmt: skip
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps([clip]))
    expected = np.full((4, 2, 17, 3), np.nan)
    expected[0, 0], expected[2] = rows[0], rows[1:3]
    assert_poses_equal(poses := read_poses(path), expected)
    assert poses.frame_size == (320, 240) and not poses.omits_empty_frames
    (path := tmp_path / "b.pkl").write_bytes(pickle.dumps([clip | {"total_frames": 2}]))
    with pytest.raises(JoloError, match=r"indices in \[0, 2\), got 2"):
        read_poses(path)


@pytest.mark.parametrize("shape", [(4, 33, -1), (4, 1, 33, -1), (4, -1)])
@pytest.mark.parametrize("channels", [[0, 1], [0, 1, 2], [0, 1, 3], [0, 1, 2, 3], [0, 1, 2, 3, 0]])
def test_mediapipe_array_is_normalized_and_never_scored_by_z(tmp_path, channels, shape):
    landmarks = create_landmarks()
    np.save(tmp_path / "a.npy", np.nan_to_num(landmarks[..., channels]).reshape(shape))
    poses = read_poses(tmp_path / "a.npy")
    assert_poses_equal(poses, landmarks[..., [0, 1, 3] if 3 in channels else [0, 1]])
    assert (poses.layout.name, poses.frame_size) == ("mediapipe33", (1, 1))


def test_mediapipe_holistic_pixel_and_world_arrays(tmp_path):
    landmarks, path = create_landmarks(), tmp_path / "a.npy"
    np.save(path, np.pad(landmarks.reshape(4, -1), ((0, 0), (0, 1530))))
    assert_poses_equal(read_poses(path), landmarks[..., [0, 1, 3]])
    np.save(path, landmarks * (400, 400, 400, 1))
    assert read_poses(path).frame_size is None
    world = landmarks[..., :3] - landmarks[:, 23:25, :3].mean(axis=1, keepdims=True)
    np.save(path, world)
    assert read_poses(path).keypoints is None
    np.testing.assert_allclose(read_poses(path).keypoints_3d[:, 0], world, atol=1e-6)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((4, 512)), r"shape \(4, 512\)"),
        (np.full((4, 17, 3), 3.0), "expected scores in"),
        (np.array([{}]), "malformed"),
    ],
)
def test_array_of_other_data_is_rejected(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(JoloError, match=message):
        read_poses(tmp_path / "a.npy")


SPREADSHEET_DIALECTS = st.builds(
    lambda separators, **options: dict(delimiter=separators[0], decimal=separators[1], **options),
    st.sampled_from([",.", ";,", ";.", "\t,"]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r", "\r\n\r\n"]),
    prefix=st.sampled_from(["", "\ufeff", "\ufeffSession 1\n\n"]),
)


@given(
    dialect=SPREADSHEET_DIALECTS,
    template=st.sampled_from(
        ["{field}{index}", "landmark_{index}_{field}", "{name}_{field}", "{field}_{name}"]
    ),
    first_number=st.integers(0, 1),
)
def test_mediapipe_csv_parses_in_any_dialect(tmp_path, dialect, template, first_number):
    path = write_rows(tmp_path / "a.csv", create_landmark_rows(template, first_number), **dialect)
    assert_poses_equal(poses := read_poses(path), create_landmarks()[..., [0, 1, 3]])
    assert poses.frame_size == (1, 1) and not poses.omits_empty_frames


def test_csv_with_a_row_per_joint(tmp_path):
    rows = [
        [float(index), float(joint), *frame[joint]]
        for index, frame in list_present(create_landmarks())
        for joint in reversed(range(33))
    ]
    path = write_rows(tmp_path / "a.csv", [["frame", "landmark", *"xyz", "visibility"], *rows])
    assert_poses_equal(poses := read_poses(path), create_landmarks()[..., [0, 1, 3]])
    assert poses.omits_empty_frames


def test_csv_without_frame_numbers_rejects_a_row_of_empty_cells(tmp_path):
    rows = [row[1:] for row in create_landmark_rows()]
    with pytest.raises(JoloError, match=r"line 3: .* Add a `frame` column"):
        read_poses(write_rows(tmp_path / "a.csv", rows))
    rows[2] = [0] * 132
    poses = read_poses(write_rows(tmp_path / "a.csv", rows))
    assert_poses_equal(poses, create_landmarks()[..., [0, 1, 3]])


@given(dialect=SPREADSHEET_DIALECTS, individuals=st.sampled_from([(), ("anna", "ben")]))
def test_deeplabcut_csv_matches_body_parts_by_name(tmp_path, dialect, individuals):
    frames = create_frames(3 * max(len(individuals), 1)).reshape(4, -1, 3, 3)
    path = write_rows(tmp_path / "a.csv", create_deeplabcut_rows(frames, individuals), **dialect)
    assert_poses_equal(poses := read_poses(path, PoseReadOptions(MOUSE)), frames)
    assert not poses.omits_empty_frames
    with pytest.raises(JoloError, match=r"tail, left_paw, snout;.*--layout"):
        read_poses(path)


@pytest.mark.parametrize("name", ["clip_1.txt", "a.json", "a.npy", "wide.csv", "animals.csv"])
@given(data=st.data())
def test_corrupt_tool_output_parses_or_raises_jolo_error(tmp_path, name, data):
    path, animals = tmp_path / name, create_frames(6).reshape(4, 2, 3, 3)
    {
        "clip_1.txt": lambda: write_labels(tmp_path, create_detections(3, 1) / FRAME_SCALE),
        "a.json": lambda: write_mmpose(path, create_frames(3)),
        "a.npy": lambda: np.save(path, create_frames(3).astype(np.float16)),
        "wide.csv": lambda: write_rows(path, create_landmark_rows()[:2]),
        "animals.csv": lambda: write_rows(path, create_deeplabcut_rows(animals, ("a", "b"))),
    }[name]()
    content = bytearray(path.read_bytes())
    start = data.draw(st.integers(0, len(content) - 1))
    content[start : start + data.draw(st.integers(0, 8))] = data.draw(st.binary(max_size=4))
    path.write_bytes(content)
    with suppress(JoloError):
        poses = read_poses(tmp_path if path.suffix == ".txt" else path, PoseReadOptions(MOUSE))
        assert poses.positions.shape[2] == len(poses.layout.joints)
