import json
import os
import shutil
import signal
import subprocess
import zipfile

import numpy as np
import pytest

from models import OnlineRecognizer, Recognizer
from models.appearance.encoder import AppearanceEncoder
from models.inference.clip_classifier import ClipClassifier
from pipeline import JoloError
from pipeline.flow.batch import HostSolver
from pipeline.poses.layouts import JOLO14
from pipeline.poses.sequence import PoseSequence
from pipeline.poses.tracking import PoseTracker, assign_track_ids
from pipeline.video.decoders import open_video
from tests.helpers import (
    PROJECT_DIRECTORY,
    create_standing_poses,
    encode_video,
    run_jolo,
    save_poses,
    start_jolo,
)


def read_clip(dataset, name):
    images = [frame.to_rgb_array() for frame in open_video(dataset / f"{name}.mp4").read_frames()]
    return np.array(images), np.load(dataset / f"{name}.npz")["keypoints"]


@pytest.fixture(scope="module")
def scene(dataset):
    """Two persons side by side, with three actions each. The second leaves after two."""
    columns = [
        [
            np.concatenate(arrays)
            for arrays in zip(*(read_clip(dataset, f"{a}/s3-0") for a in actions), strict=True)
        ]
        for actions in (("squat", "raise-arm", "squat"), ("raise-arm", "raise-arm", "squat"))
    ]
    (left_images, left_poses), (right_images, right_poses) = columns
    poses = np.concatenate([left_poses, right_poses + np.float32((224, 0))], axis=1)
    poses[64:, 1] = np.nan
    return np.concatenate([left_images, right_images], axis=2), poses


@pytest.mark.parametrize(("window", "stride"), [(1, 0.5), (0.8, 0.8), (0.5, 1), (5, None)])
def test_online_segments_match_the_timeline(run, scene, window, stride):
    options, segments = {"window": window, "stride": stride, "threshold": 0}, []
    recognizer = OnlineRecognizer(run, on_segment=segments.append, **options)
    for index, (image, poses) in enumerate(zip(*scene, strict=True)):
        recognizer.process_frame(image, 100 + index / 30, poses)
    recognizer.finish()
    expected = Recognizer(run).timeline(*scene, per_person=True, **options)
    assert {segment.person for segment in expected} == {0, 1}
    pairs = (sorted(items, key=lambda s: (s.start, s.person)) for items in (segments, expected))
    for actual, segment in zip(*pairs, strict=True):
        assert (actual.person, actual.label, actual.box) == (
            segment.person,
            segment.label,
            segment.box,
        )
        values = actual.start - 100, actual.end - 100, actual.score
        assert values == pytest.approx((segment.start, segment.end, segment.score), abs=2e-3)


def test_tracks_have_ids_boxes_and_labels_and_a_segment_ends_when_its_person_leaves(run):
    segments, image = [], np.zeros((128, 320, 3), np.uint8)
    recognizer = OnlineRecognizer(run, window=0.5, threshold=0, on_segment=segments.append)
    poses = np.concatenate([create_standing_poses(1, x)[0] for x in (50, 250)])
    for index in range(30):
        tracks = recognizer.process_frame(image, index / 30, poses[:: (-1) ** index])
        boxes = {track.track_id: track.box for track in tracks}
        assert boxes == {0: (22, 14, 78, 114), 1: (222, 14, 278, 114)}
        assert all((track.label is not None) == (index >= 15) for track in tracks)
    assert recognizer.process_frame(image, 1, []) == [] and not segments
    recognizer.process_frame(image, 1e6, [])
    assert sorted(segment.person for segment in segments) == [0, 1]
    assert len(recognizer._buffer) == 1
    for arguments, message in (
        ((image, 0, poses), "expected seconds after"),
        ((image[:64], 2e6, poses), "expected the first one's"),
        ((image / 255, 2e6, poses), "uint8"),
        ((image, None, poses), "timestamp is None"),
        ((image, 2e6, poses[:, :5]), "layout jolo14"),
        ((image, 2e6, poses[0]), "A single person needs that axis"),
        ((image, 2e6, [poses[0], poses[1, :5]]), r"shape \(persons, 14"),
        ((image, 2e6, 1), r"shape \(persons, 14"),
        ((image, 2e6, poses / 320), "multiply them"),
    ):
        with pytest.raises(JoloError, match=message):
            recognizer.process_frame(*arguments)


@pytest.mark.parametrize(
    "timestamps", [np.arange(120) / 29.97, (np.arange(90) / 30).round(3)], ids=["ntsc", "ms"]
)
def test_an_action_that_ends_just_after_a_window_is_one_segment(run, timestamps):
    segments, image = [], np.zeros((128, 160, 3), np.uint8)
    recognizer = OnlineRecognizer(run, threshold=0, streams=["joint"], on_segment=segments.append)
    for timestamp in timestamps:
        recognizer.process_frame(image, timestamp, create_standing_poses(1)[0])
    recognizer.finish()
    [segment] = segments
    assert (segment.start, segment.end) == pytest.approx((0, timestamps[-1] + 1 / 30), abs=2e-3)


def test_a_label_changes_when_its_person_leaves_and_not_in_a_missed_frame(run):
    changes, image = [], np.zeros((128, 160, 3), np.uint8)
    options = {"window": 1, "threshold": 0, "streams": ["joint"]}
    recognizer = OnlineRecognizer(run, on_label=changes.append, **options)
    for index in range(100):
        is_visible = index < 60 and index not in (30, 40)
        recognizer.process_frame(image, index / 30, list(create_standing_poses(1)[0]) * is_visible)
    first, last = changes
    assert (first.time, first.person) == (1, 0) and first.label and first.box
    assert (last.time, last.person, last.label, last.box) == (3, 0, None, None)


def test_millisecond_timestamps_give_a_warning(run):
    recognizer = OnlineRecognizer(run, streams=["joint"])
    with pytest.warns(UserWarning, match="33 s apart"):
        for index in range(12):
            recognizer.process_frame(np.zeros((8, 8, 3), np.uint8), 33 * index, [])


def test_pose_lists_may_have_any_person_count_in_each_frame(run, scene):
    recognizer, poses = Recognizer(run), scene[1].copy()
    poses[:3] = np.nan
    frame_poses = [[pose.tolist() for pose in frame if not np.isnan(pose).all()] for frame in poses]
    assert set(map(len, frame_poses)) == {0, 1, 2}
    assert recognizer.predict(None, frame_poses) == recognizer.predict(None, poses)
    for call, message in (
        (lambda: recognizer.predict("a.mp4", frame_poses), "both as paths"),
        (lambda: recognizer.predict(None, poses, top=-1), "top is -1"),
        (lambda: recognizer.timeline(None, poses, window=1, threshold=50), "threshold is 50"),
    ):
        with pytest.raises(JoloError, match=message):
            call()


def test_the_incremental_tracker_matches_the_whole_clip_tracker():
    rng = np.random.default_rng(0)
    paths = np.stack([np.linspace(a, b, 400) for a, b in ((0, 800), (800, 0), (400, 410))], axis=1)
    poses = create_standing_poses(400) + (paths[..., None, None] * (1, 0)).astype(np.float32)
    poses[rng.random((400, 3)) < 0.2], poses[100:150, 0], poses[240:320, 2] = np.nan, np.nan, np.nan
    tracker = PoseTracker(3, 14)
    expected = assign_track_ids(PoseSequence(JOLO14, poses))
    assert np.array_equal([tracker.update_tracks(frame) for frame in poses], expected)
    assert expected.max() >= 3


def test_arrays_and_an_archive_give_the_scores_of_files_and_the_run(run, dataset, tmp_path):
    images, poses = read_clip(dataset, "squat/s3-0")
    lossless = encode_video(tmp_path / "a.mkv", images, codec="ffv1", pixel_format="bgr0")
    expected = Recognizer(run).predict(lossless, save_poses(tmp_path / "a.npz", poses))
    run_jolo("export", shutil.copytree(run, tmp_path / "run"), "--out", tmp_path / "model.jolo")
    shutil.rmtree(tmp_path / "run")
    actual = Recognizer(tmp_path / "model.jolo").predict(images, poses)
    assert [p.score for p in actual] == pytest.approx([p.score for p in expected], abs=2e-3)
    assert Recognizer(run).predict(None, poses) == Recognizer(run).predict(tmp_path / "a.npz")
    with zipfile.ZipFile(tmp_path / "model.jolo") as archive:
        assert (
            len(archive.namelist()) == 6
            and b"/" not in archive.read("run.json").partition(b'"split"')[0]
        )
    (tmp_path / "model.jolo").write_bytes((tmp_path / "model.jolo").read_bytes()[:1000])
    assert (
        "complete .jolo" in run_jolo("predict", tmp_path / "model.jolo", lossless, status=1).output
    )


def test_a_directory_is_rejected_as_the_rendered_video(run, tmp_path):
    (path := tmp_path / "out.mp4").mkdir()
    assert "is a directory" in run_jolo("predict", run, "-", "--render", path, status=1).output


def test_standard_input_gives_events_and_ctrl_c_leaves_a_playable_video(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from pipeline.poses.estimators import ESTIMATORS\n"
        "ESTIMATORS['mediapipe'] = 'tests.helpers:StubEstimator'\n"
    )
    images = np.random.default_rng(0).integers(256, size=(90, 96, 128, 3), dtype=np.uint8)
    content = encode_video(tmp_path / "in.mkv", images).read_bytes()
    options = ["--window", 0.5, "--threshold", 0, "--render", tmp_path / "out.mp4"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{PROJECT_DIRECTORY}"}
    with start_jolo(
        "predict", run, "-", *options, stdin=subprocess.PIPE, env=environment
    ) as process:
        process.stdin.buffer.write(content)  # the pipe stays open, as a camera's would
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["event"] == "label"
        process.send_signal(signal.SIGINT)
        lines = process.stdout.read().splitlines()
        assert process.wait() == 0
    assert any('"event": "segment"' in line for line in lines)
    rendered = open_video(tmp_path / "out.mp4")
    assert rendered.size == (128, 96) and sum(1 for _ in rendered.read_frames()) > 1


@pytest.fixture(scope="module")
def appearance_run(dataset, quick_recipe, tiny_encoder, tmp_path_factory):
    directory = tmp_path_factory.mktemp("appearance")
    run_jolo("extract", "--root", dataset, "--out", directory / "shards", "--workers", 1)
    options = ["--recipe", quick_recipe, "--encoder", tiny_encoder, "--epochs", 0]
    streams = ["--stream", "jfp", "--stream", "appearance"]
    run_jolo("train", "--data", directory / "shards", "--out", directory / "r", *options, *streams)
    return directory / "r"


def recognize_online(run, scene, **options):
    segments = []
    recognizer = OnlineRecognizer(run, on_segment=segments.append, **options)
    for index, (image, poses) in enumerate(zip(*scene, strict=True)):
        recognizer.process_frame(image, index / 30, poses)
    recognizer.finish()
    return sorted(segments, key=lambda segment: (segment.start, segment.person))


@pytest.mark.parametrize("stride", [0.5, 0.25, 0.1])
def test_each_pair_is_solved_once_and_each_image_embedded_once(
    appearance_run, scene, stride, monkeypatch
):
    pair_counts, images = [], []
    solve, embed = HostSolver.solve_pooled, AppearanceEncoder.embed_frames
    monkeypatch.setattr(ClipClassifier, "warm_up", lambda _: None)
    monkeypatch.setattr(
        HostSolver, "solve_pooled", lambda s, b: pair_counts.append(len(b.pairs)) or solve(s, b)
    )
    monkeypatch.setattr(
        AppearanceEncoder,
        "embed_frames",
        lambda s, clips: images.extend(clips[0][: len(clips[0]) // 2]) or embed(s, clips),
    )
    scene, options = (scene[0][:90], scene[1][:90, :1]), {"window": 1, "stride": stride}
    results = []
    for recognize in (
        lambda: Recognizer(appearance_run).timeline(*scene, threshold=0, **options),
        lambda: recognize_online(appearance_run, scene, threshold=0, **options),
    ):
        results.append([(s.start, s.end, s.label, round(s.score, 5)) for s in recognize()])
        assert sum(pair_counts) == 44 * 14  # every second frame of 90, and 14 joints
        assert 10 <= len(images) <= 12  # 2 for the first window, then about 4 a second
        pair_counts.clear()
        images.clear()
    assert results[0] == results[1] != []


def test_a_windows_appearance_input_has_only_its_own_frames(appearance_run, monkeypatch):
    images = np.repeat(np.uint8([0, 100, 200]), 30)[:, None, None, None] + np.zeros(
        (128, 160, 3), "u1"
    )
    inputs = []
    monkeypatch.setattr(
        AppearanceEncoder,
        "embed_frames",
        lambda _, clips: clips[0][None, : len(clips[0]) // 2, 0, 0, :1],
    )
    monkeypatch.setattr(
        ClipClassifier,
        "classify_inputs",
        lambda _, arrays: inputs.append(arrays["appearance"][0]) or (np.ones(1), False),
    )
    Recognizer(appearance_run).timeline(images, create_standing_poses(90), window=1)
    assert inputs == pytest.approx([0, 200 / 3, 100, 150, 200], abs=1)  # the first has 2 images


def test_an_unseen_action_is_labeled_unknown_and_a_known_one_by_its_class(
    tiny_encoder, extract, tmp_path
):
    rng, poses = np.random.default_rng(0), create_standing_poses(60)
    colors = {"red": (200, 40, 40), "blue": (40, 40, 200), "green": (40, 200, 40)}

    def create_images(name, frame_count, gain=1):
        image = gain * rng.uniform(0.7, 1, (128, 160, 1)) * colors[name]
        return np.repeat(image.astype(np.uint8)[None], frame_count, axis=0)

    for name in ("red", "blue"):
        (directory := tmp_path / "clips" / name).mkdir(parents=True)
        for index in range(20):
            images = create_images(name, 8, rng.uniform(0.7, 1.25))
            encode_video(directory / f"{index}.mp4", images)
            save_poses(directory / f"{index}.npz", poses[:8])
    extract(tmp_path / "clips", "--modality", "frames")
    run, options = tmp_path / "run", ["--encoder", tiny_encoder, "--stream", "appearance"]
    run_jolo("train", "--data", tmp_path / "shards", "--out", run, *options)
    scene = np.concatenate([create_images(name, 30) for name in ("red", "green")]), poses
    for segments in (
        Recognizer(run).timeline(*scene, window=1, stride=1, smooth=False),
        recognize_online(run, scene, window=1, stride=1, smooth=False),
    ):
        actual = [(round(s.start, 2), round(s.end, 2), s.label) for s in segments]
        assert actual == [(0, 1, "red"), (1, 2, "unknown")]


@pytest.mark.parametrize(("fps", "expected_count"), [(10, 10), (20, 20), (30, 15), (60, 20)])
def test_poses_are_estimated_at_most_about_20_times_a_second(
    run, stub_estimator, monkeypatch, fps, expected_count
):
    timestamps = []

    def estimate_poses(frame, timestamp):
        timestamps.append(timestamp)
        return list(create_standing_poses(1, 50 + 20 * timestamp)[0])

    monkeypatch.setattr(stub_estimator, "start_session", lambda *_: estimate_poses)
    recognizer, image = OnlineRecognizer(run), np.zeros((128, 160, 3), np.uint8)
    for index in range(fps):
        [track] = recognizer.process_frame(image, index / fps)
        assert track.box[0] == pytest.approx(22 + 20 * timestamps[-1], abs=0.1)
    assert len(timestamps) == expected_count
