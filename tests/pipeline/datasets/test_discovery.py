import os
import pickle
import wave

import av
import numpy as np
import pytest
from PIL import Image

from pipeline import JoloError
from pipeline.datasets import load_dataset
from pipeline.datasets.discovery import resolve_sources, scan_class_directories
from pipeline.datasets.options import DatasetOptions
from pipeline.datasets.pose_sources import find_sidecar_poses
from pipeline.poses.formats.reader import read_poses
from pipeline.video.file_type import is_video_file
from tests.helpers import create_standing_poses, save_poses
from tests.pipeline.poses.test_formats import create_detections, write_openpose
from tests.pipeline.poses.test_tool_formats import FRAME_SCALE, write_labels

LABEL_LINE = "0" + " 0.5" * 55
OPENPOSE_FRAME = '{"version": 1.3, "people": []}'


def create_files(root, paths, text=""):
    for path in paths.split():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def list_clips(root, poses=None):
    rows, _ = scan_class_directories(root, poses)
    return sorted(f"{row.label}:{row.split}".rstrip(":") for row in rows)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("Training/a/1.mp4 testing/b/1.mp4 validation/a/1.npz", "a:train a:val b:test"),
        ("videos/a/1.mp4 videos/b/1.mp4", "a b"),
        ("UCF-101/a/1.mp4 UCF-101/b/1.mp4 UCF-101/all.pkl", "a b"),
        ("data/train_set/videos/a/1.mp4 data/valid/videos/b/1.mp4", "a:train b:val"),
        ("a/train/1.mp4 a/test/1.mp4 b/train/1.mp4 b/test/1.mp4", "a:test a:train b:test b:train"),
        ("a/s1/1.mp4 a/s2/1.mp4 b/s1/1.mp4 b/s2/1.mp4", "a a b b"),
        ("s1/a/1.mp4 s1/b/1.mp4 s2/a/1.mp4 s2/b/1.mp4", "a a b b"),
        ("a/a_01/1.mp4 a/a_02/1.mp4 b/b_01/1.mp4", "a a b"),
        ("car/1.mp4 train/1.mp4 video/1.mp4", "car train video"),
        ("train/train/1.mp4 test/car/1.mp4", "car:test train:train"),
        ("frames/a/x/1.jpg frames/a/x/2.jpg frames/b/x/1.jpg frames/b/x/2.jpg", "a b"),
        ("train/a/1.npz train/a/1.jpg train/a/2.jpg", "a:train"),
        ("a/x/alphapose-results.json a/y/alphapose-results.json", "a a"),
        ("a/1.mp4", "a"),
    ],
)
def test_classes_and_subsets_follow_the_directory_tree(tmp_path, paths, expected):
    create_files(tmp_path, paths)
    assert list_clips(tmp_path) == expected.split()


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("a/anna/1.mp4 a/ben/1.mp4 b/anna/1.mp4 b/ben/1.mp4", "may be a, b, or .* anna, ben"),
        ("anna/0/1.mp4 ben/0/1.mp4 ben/1/1.mp4", "may be anna, ben, or"),
        ("videos/a/1.mp4 poses/a/1.npz", "'poses' is not a class name"),
        ("a/1.mp4 b/1.mp4 poses/1.npz", "'poses' is not a class name"),
        ("training/a/1.mp4 extra/a/1.mp4", "'training' is not a class name"),
        ("train/1.mp4 test/2.mp4", "outside a class directory"),
        ("videos/1.npz", "outside a class directory"),
        ("1.mp4 a/1.mp4", r"1\.mp4: is outside a class directory"),
    ],
)
def test_ambiguous_tree_is_rejected_with_the_cause(tmp_path, paths, message):
    create_files(tmp_path, paths)
    with pytest.raises(JoloError, match=message):
        scan_class_directories(tmp_path)


def test_pose_directory_inside_the_root_is_not_a_class(tmp_path):
    for label in "ab":
        create_files(tmp_path, f"videos/{label}/1.mp4")
        save_poses(tmp_path / f"poses/{label}/1.npz", create_standing_poses(2))
    clips = load_dataset("custom", DatasetOptions(tmp_path, poses=tmp_path / "poses")).clips
    expected = [(label, f"{tmp_path}/poses/{label}/1.npz") for label in "ab"]
    assert [(clip.label, clip.sources.poses) for clip in clips] == expected


def test_every_skipped_file_is_named(tmp_path):
    create_files(tmp_path, "a/1.mp4 a/1.jpg a/notes.docx a/Thumbs.db b/Thumbs.db b/2.mp4")
    create_files(tmp_path, "a/1DLC_resnet50_labeled.mp4 b/x/1.jpg b/x/2.jpg b/x/log.txt")
    create_files(tmp_path, "b/ratings.csv b/2.info.json", '{"title": "rating"}')
    dataset = load_dataset("custom", DatasetOptions(tmp_path))
    assert [clip.id for clip in dataset.clips] == ["a/1", "b/2", "b/x"]
    assert [note.partition(": ")[2] for note in dataset.notes if "Skipped" in note] == [
        "1.jpg, 1DLC_resnet50_labeled.mp4, notes.docx",
        "2.info.json, ratings.csv",
        "log.txt",
        "Thumbs.db",
    ]


@pytest.mark.parametrize(
    ("paths", "text", "expected"),
    [
        ("clip.CSV", "", "clip.CSV"),
        ("clip.mp4.json", "", "clip.mp4.json"),
        ("clip_landmarks.npy", "", "clip_landmarks.npy"),
        ("results_clip.json", "", "results_clip.json"),
        ("clipDLC_resnet50_el.csv clipDLC_resnet50_el.h5", "", "clipDLC_resnet50_el.csv"),
        ("clip_json/clip_000000.json", OPENPOSE_FRAME, "clip_json"),
        ("clip_000000.json clip_000001.json", OPENPOSE_FRAME, "."),
        ("clip/alphapose-results.json clip/sep-json/0.json", "", "clip/alphapose-results.json"),
        ("clip/sep-json/0.json clip/AlphaPose_clip.mp4", OPENPOSE_FRAME, "clip/sep-json"),
        ("labels/clip_2.txt", LABEL_LINE, "labels"),
        ("clip/labels/clip_2.txt", LABEL_LINE, "clip/labels"),
    ],
)
def test_pose_source_beside_a_video_is_not_a_clip_of_its_own(tmp_path, paths, text, expected):
    create_files(tmp_path / "a", f"clip.mp4 {paths}", text)
    assert find_sidecar_poses(f"{tmp_path}/a/clip.mp4") == str(tmp_path / "a" / expected)
    assert list_clips(tmp_path) == ["a"]


@pytest.mark.parametrize(
    "path", ["clip.csv", "clip.npy", "clipDLC_resnet50.h5", "clip_json/x", "clip/clip_1.txt"]
)
def test_unreadable_poses_are_not_replaced_by_estimates(tmp_path, path):
    create_files(tmp_path, f"clip.mp4 {path}", "unreadable")
    sources = resolve_sources(tmp_path / "clip.mp4", None)
    assert not sources.estimate_poses
    with pytest.raises(JoloError, match=path.split("/")[0]):
        read_poses(tmp_path / sources.poses)


def test_two_pose_sources_are_rejected_unless_one_is_estimated(tmp_path):
    create_files(tmp_path, "clip.mp4 clip.json")
    save_poses(tmp_path / "clip.npz", create_standing_poses(2))
    with pytest.raises(JoloError, match=r"clip\.json, .*clip\.npz; expected 1"):
        find_sidecar_poses(f"{tmp_path}/clip.mp4")
    save_poses(tmp_path / "clip.npz", create_standing_poses(2), estimator="mediapipe")
    assert find_sidecar_poses(f"{tmp_path}/clip.mp4") == f"{tmp_path}/clip.json"


def test_new_pose_file_invalidates_the_directory_index(tmp_path):
    create_files(tmp_path, "clip.mp4")
    os.utime(tmp_path, (0, 0))
    assert find_sidecar_poses(f"{tmp_path}/clip.mp4") is None
    create_files(tmp_path, "clip.npz")
    assert find_sidecar_poses(f"{tmp_path}/clip.mp4") == f"{tmp_path}/clip.npz"


def test_shared_directory_without_videos_has_a_clip_per_name(tmp_path):
    for name in "xy":
        write_labels(tmp_path / "a/labels", create_detections(17) / FRAME_SCALE, name=name)
        write_openpose(tmp_path / "b", create_detections(25), name)
    dataset = load_dataset("custom", DatasetOptions(tmp_path))
    assert [clip.id for clip in dataset.clips] == ["a/x", "a/y", "b/x", "b/y"]


def write_pose_source(directory, kind, names):
    if kind == "labels":
        for name in names:
            write_labels(directory / kind, create_detections(17) / FRAME_SCALE, name=name)
    elif kind == "all.pkl":
        keypoints = create_detections(17)[None, ..., :2]
        clips = [{"frame_dir": name, "keypoint": keypoints} for name in names]
        (directory / kind).write_bytes(pickle.dumps(clips))
    else:
        save_poses(directory / kind, create_standing_poses(2))
    return directory / kind


@pytest.mark.parametrize(
    ("kind", "pose_names", "video_names", "is_shared"),
    [
        ("x.npz", "x", "xy", True),
        *((kind, "x", "xy", True) for kind in ("labels", "all.pkl")),
        *((kind, "xy", "xx", True) for kind in ("labels", "all.pkl")),
        *((kind, "xy", "xy", False) for kind in ("labels", "all.pkl")),
    ],
)
def test_poses_never_serve_two_videos(tmp_path, kind, pose_names, video_names, is_shared):
    write_pose_source(tmp_path, kind, pose_names)
    rows = [
        f"{label}/{name}.mp4,{kind},{label}" for label, name in zip("ab", video_names, strict=True)
    ]
    (tmp_path / "clips.csv").write_text("\n".join(["video,poses,label", *rows]))
    if is_shared:
        with pytest.raises(JoloError, match=r"same poses to .*a/x\.mp4 and .*b/.\.mp4"):
            load_dataset("custom", DatasetOptions(tmp_path))
    else:
        assert len(load_dataset("custom", DatasetOptions(tmp_path)).clips) == 2


@pytest.mark.parametrize("name", ["take", "take.dat"])
def test_video_with_an_unknown_suffix_is_found_by_content(tmp_path, name):
    create_files(tmp_path, "a/take.npz")
    with av.open(str(tmp_path / "a" / name), "w", "avi") as container:
        stream = container.add_stream("mpeg4", rate=25, width=32, height=32)
        for frame in [av.VideoFrame(32, 32, "yuv420p") for _ in range(3)] + [None]:
            container.mux(stream.encode(frame))
    (row,), notes = scan_class_directories(tmp_path)
    assert (row.video, notes) == (f"a/{name}", ())
    assert find_sidecar_poses(f"{tmp_path}/a/{name}") == f"{tmp_path}/a/take.npz"


def test_text_audio_and_still_images_are_not_videos(tmp_path):
    create_files(tmp_path, "README notes.nfo", "A line of text.\n" * 500)
    create_files(tmp_path, "empty")
    Image.fromarray(np.zeros((32, 32), np.uint8)).save(tmp_path / "image", "png")
    with wave.open(str(tmp_path / "audio"), "w") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(8000))
    assert not any(map(is_video_file, tmp_path.iterdir()))
