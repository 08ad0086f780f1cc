import json
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pipeline.errors import JoloError
from pipeline.poses.formats.options import PoseReadOptions
from pipeline.poses.formats.reader import read_poses
from pipeline.poses.layouts import LAYOUTS
from tests.helpers import create_kinect_body, create_standing_poses, format_ntu_skeleton, save_poses


def create_detections(joint_count, frame_count=3):
    """Return random (frames, joints, 3) rows of x, y and score."""
    shape = (frame_count, joint_count, 3)
    return np.random.default_rng(0).uniform((5, 5, 0.5), (300, 200, 1), shape).round(2)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_openpose(directory, frames, name="clip"):
    for index, frame in enumerate(frames):
        persons = [] if frame is None else [{"pose_keypoints_2d": frame.ravel().tolist()}]
        write_json(directory / f"{name}_{index:012}_keypoints.json", {"people": persons})
    return directory


def write_coco_results(path, frames):
    results = [
        {"image_id": f"{i}.jpg", "keypoints": f.ravel().tolist()} for i, f in enumerate(frames)
    ]
    return write_json(path, results[::-1])


def write_kinetics(path, frames):
    persons = [
        {"pose": (f[:, :2] / 400).ravel().tolist(), "score": f[:, 2].tolist()} for f in frames
    ]
    entries = [{"frame_index": i + 1, "skeleton": [person]} for i, person in enumerate(persons)]
    return write_json(path, {"data": entries})


def write_annotations(path, frames, protocol=4):
    clip = {
        "frame_dir": "clip", "label": np.int64(3), "img_shape": (240, 320),
        "keypoint": np.asfortranarray(frames[None, ..., :2]),
        "keypoint_score": frames[None, ..., 2],
    }  # fmt: skip
    content = {"split": {}, "annotations": [clip | {"frame_dir": "other", "keypoint": 0}, clip]}
    path.write_bytes(pickle.dumps(content, protocol))
    return path


@pytest.mark.parametrize(
    ("write", "name", "joint_count", "layout"),
    [
        (write_openpose, "clip", 18, "openpose18"),
        (write_openpose, "clip", 25, "body25"),
        (write_coco_results, "a.json", 17, "coco17"),
        (write_coco_results, "a.json", 26, "halpe26"),
        (write_kinetics, "a.json", 18, "openpose18"),
        *((lambda *a, p=p: write_annotations(*a, p), "a.pkl", 17, "coco17") for p in (2, 4, 5)),
    ],
)
def test_format_parses_joints_scores_and_layout(tmp_path, write, name, joint_count, layout):
    frames = create_detections(joint_count)
    poses = read_poses(write(tmp_path / name, frames), PoseReadOptions(name="clip"))
    assert poses.layout.name == layout
    scale = 400 if write is write_kinetics else 1
    assert poses.keypoints[:, 0] * scale == pytest.approx(frames[..., :2], abs=1e-3)
    assert poses.scores[:, 0] == pytest.approx(frames[..., 2])


def test_openpose_keeps_empty_frames_and_filters_by_video_name(tmp_path):
    write_openpose(tmp_path, create_detections(25, 2), "other")
    write_openpose(tmp_path, [None, *create_detections(25), None])
    poses = read_poses(tmp_path, PoseReadOptions(name="clip"))
    is_empty = np.isnan(poses.keypoints).all(axis=(1, 2, 3))
    assert is_empty.tolist() == [True, False, False, False, True]


def test_annotation_img_shape_is_height_then_width(tmp_path):
    path = write_annotations(tmp_path / "a.pkl", create_detections(17))
    assert read_poses(path, PoseReadOptions(name="clip")).frame_size == (320, 240)


def test_all_zero_scores_mean_unscored(tmp_path):
    poses = read_poses(write_kinetics(tmp_path / "a.json", create_detections(18) * (1, 1, 0)))
    assert poses.scores is None and not np.isnan(poses.keypoints).any()


def test_ambiguous_layout_or_units_error_names_the_option(tmp_path):
    ambiguous = write_coco_results(tmp_path / "a.json", create_detections(25))
    with pytest.raises(JoloError, match="--layout with kinect25 or body25"):
        read_poses(ambiguous)
    assert read_poses(ambiguous, PoseReadOptions(LAYOUTS["body25"])).layout.name == "body25"
    normalized = write_openpose(tmp_path / "b", create_detections(25) / (400, 400, 1))
    with pytest.raises(JoloError, match="--pose-size 1x1"):
        read_poses(normalized)
    poses = read_poses(normalized, PoseReadOptions(frame_size=(1, 1))).rescale_to_frame((400, 400))
    assert poses.keypoints[:, 0] == pytest.approx(create_detections(25)[..., :2], abs=1e-3)


class MaliciousPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_never_runs_code(tmp_path):
    payload = MaliciousPickle(tmp_path / "ran")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"annotations": [payload]}))
    np.savez(tmp_path / "a.npz", keypoints=np.array([payload]))
    for name in ("a.pkl", "a.npz"):
        with pytest.raises(JoloError):
            read_poses(tmp_path / name)
    assert not payload.path.exists()


def test_input_that_exceeds_a_limit_is_rejected(tmp_path):
    (tmp_path / "a.skeleton").write_text("999999999999\n0\n")
    write_json(tmp_path / "a.json", [{"image_id": 10**12, "keypoints": [5] * 51}])
    save_poses(tmp_path / "a.npz", np.ones((1, 101, 14, 2)))
    for name in ("a.skeleton", "a.json", "a.npz"):
        with pytest.raises(JoloError, match="the limit is"):
            read_poses(tmp_path / name)


@given(
    joints=arrays(float, (3, 25, 3), elements=st.floats(0.5, 5)),
    line_ending=st.sampled_from(["\n", "\r\n", " \n", "\n\n"]),
    bom=st.sampled_from(["", "\ufeff"]),
)
def test_skeleton_file_parses_with_any_line_ending(tmp_path, joints, line_ending, bom):
    text = bom + format_ntu_skeleton([[(7, frame)] for frame in joints]).replace("\n", line_ending)
    (tmp_path / "a.skeleton").write_bytes(text.encode())
    assert read_poses(tmp_path / "a.skeleton").keypoints_3d[:, 0] == pytest.approx(joints, rel=1e-4)


def test_nan_and_all_zero_skeleton_joints_are_missing(tmp_path):
    body = create_kinect_body(0)
    body[3], body[5, 1] = 0, np.nan
    (tmp_path / "a.skeleton").write_text(format_ntu_skeleton([[(7, body)]]))
    joints = read_poses(tmp_path / "a.skeleton").keypoints_3d[0, 0]
    assert np.flatnonzero(np.isnan(joints).all(axis=1)).tolist() == [3, 5]


@given(st.data())
def test_skeleton_file_truncated_at_any_offset_is_rejected(tmp_path, data):
    text = format_ntu_skeleton([[(7, create_kinect_body(t))] for t in range(2)]).rstrip()
    (tmp_path / "a.skeleton").write_text(text[: data.draw(st.integers(0, len(text) - 1))])
    with pytest.raises(JoloError, match=r"a\.skeleton"):
        read_poses(tmp_path / "a.skeleton")


@pytest.mark.parametrize("name", ["a.skeleton", "a.npz", "a.pkl", "results.json", "kinetics.json"])
@given(data=st.data())
def test_corrupt_file_parses_or_raises_jolo_error(tmp_path, name, data):
    path = tmp_path / name
    {
        "a.skeleton": lambda: path.write_text(
            format_ntu_skeleton([[(7, create_kinect_body(0))]] * 2)
        ),
        "a.npz": lambda: save_poses(path, create_standing_poses(2)),
        "a.pkl": lambda: write_annotations(path, create_detections(17, 1)),
        "results.json": lambda: write_coco_results(path, create_detections(17, 2)),
        "kinetics.json": lambda: write_kinetics(path, create_detections(18, 2)),
    }[name]()
    content = bytearray(path.read_bytes())
    start = data.draw(st.integers(0, len(content) - 1))
    content[start : start + data.draw(st.integers(0, 8))] = data.draw(st.binary(max_size=4))
    path.write_bytes(content)
    try:
        assert read_poses(path, PoseReadOptions(name="clip")).positions.ndim == 4
    except JoloError as error:
        assert name in str(error)
