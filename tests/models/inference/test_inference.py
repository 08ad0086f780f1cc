import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch

from models import Recognizer
from models.backbones.registry import BACKBONES
from models.inference.timeline import Segment, TimeWindow, merge_windows
from models.run import Run
from models.scoring.scores import load_scores
from pipeline import JoloError
from pipeline.datasets.types import ClipRange
from pipeline.features.source_reader import SourceReader
from pipeline.poses.layouts import JOLO14, LAYOUTS
from pipeline.video.decoders import open_video
from tests.helpers import create_standing_poses, encode_video, run_jolo, save_poses


@pytest.fixture(scope="module")
def recognizer(run):
    return Recognizer(run)


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """Six seconds: one person from 0 to 2 s, none from 2 to 4 s, and two from 4 to 6 s."""
    directory = tmp_path_factory.mktemp("long_video")
    keypoints = np.concatenate(
        [create_standing_poses(180, 50), create_standing_poses(180, 250)], axis=1
    )
    keypoints[60:120, 0], keypoints[:120, 1] = np.nan, np.nan
    save_poses(directory / "long.npz", keypoints)
    return encode_video(directory / "long.mp4", [np.full((128, 320, 3), 60, np.uint8)] * 180)


def predict_scores(recognizer, video, poses=None):
    """Return the probabilities in the order of `recognizer.classes`."""
    scores = {p.label: p.score for p in recognizer.predict(video, poses, top=None)}
    return [scores[label] for label in recognizer.classes]


def test_predict_matches_the_evaluation_scores(recognizer, run, dataset):
    scores = load_scores(run / "scores/fused.npz")
    for clip_id, expected in zip(scores.ids, scores.probabilities, strict=True):
        actual = predict_scores(recognizer, dataset / f"{clip_id}.mp4")
        assert actual == pytest.approx(expected, abs=1e-5)


def test_predict_continues_after_a_missing_video(run, dataset):
    videos = [dataset / "squat/s3-0.mp4", dataset / "missing.mp4", dataset / "squat/s2-0.npz"]
    result = run_jolo("predict", run, *videos, "--json", "--top", 3, status=1)
    lines = list(map(json.loads, result.stdout.splitlines()))
    assert [line["video"] for line in lines] == [str(videos[0]), str(videos[2])]
    scores = [prediction["score"] for prediction in lines[0]["predictions"]]
    assert len(scores) == 3 and scores == sorted(scores, reverse=True)
    assert "missing.mp4: no such file" in result.stderr


def test_another_layout_is_converted_or_rejected(recognizer, dataset, tmp_path):
    video = dataset / "squat/s3-0.mp4"
    keypoints = np.load(video.with_suffix(".npz"))["keypoints"]
    names = LAYOUTS["body25"].joints
    indices = [JOLO14.joints.index(name) if name in JOLO14.joints else 0 for name in names]
    body25_path = save_poses(tmp_path / "a.npz", keypoints[:, :, indices], "body25")
    expected = predict_scores(recognizer, video)
    assert predict_scores(recognizer, video, body25_path) == pytest.approx(expected, abs=1e-5)

    (tmp_path / "hand.yaml").write_text("joints: [palm, tip]\nbones: [[palm, tip]]")
    hand = save_poses(tmp_path / "b.npz", keypoints[:, :, :2], "hand")
    with pytest.raises(JoloError, match="cannot convert hand poses to jolo14"):
        recognizer.predict(recognizer.open(video, hand, layout=str(tmp_path / "hand.yaml")))


def test_keypoint_scores_absent_in_training_barely_change_a_prediction(
    recognizer, dataset, tmp_path
):
    video = dataset / "squat/s3-0.mp4"
    keypoints = np.load(video.with_suffix(".npz"))["keypoints"]
    pose_path = save_poses(tmp_path / "a.npz", keypoints, scores=np.full(keypoints.shape[:3], 0.8))
    expected = predict_scores(recognizer, video)
    assert predict_scores(recognizer, video, pose_path) == pytest.approx(expected, abs=0.1)


def test_a_custom_layout_works_from_extraction_to_prediction(dataset, quick_recipe, tmp_path):
    (tmp_path / "arm.yaml").write_text("joints: [top, mid, end]\nbones: [[top, mid], [mid, end]]")
    for video in dataset.glob("[rs][aq]*/*.mp4"):
        target = tmp_path / "clips" / video.relative_to(dataset)
        arm = np.load(video.with_suffix(".npz"))["keypoints"][:, :, 2:5]
        save_poses(target.with_suffix(".npz"), arm, "arm")
        shutil.copy(video, target)
    options = ["--root", tmp_path / "clips", "--layout", tmp_path / "arm.yaml"]
    run_jolo("extract", *options, "--out", tmp_path / "s", "--modality", "jfp")
    run_jolo("train", "--data", tmp_path / "s", "--out", tmp_path / "r", "--recipe", quick_recipe)
    assert Recognizer(tmp_path / "r").inputs(target)["jfp"].shape == (1, 4 * 8, 3, 128)


def test_segments_require_a_person_and_a_score_above_the_threshold(run, long_video):
    def predict_segments(*options):
        output = run_jolo("predict", run, long_video, "--window", 1, "--stride", 1, *options).stdout
        rows = csv.DictReader(io.StringIO(output))
        return sorted((float(row["start"]), float(row["end"]), row["person"]) for row in rows)

    assert predict_segments("--threshold", 0) == [(0, 2, ""), (4, 6, "")]
    per_person = predict_segments("--threshold", 0, "--per-person")
    assert per_person == [(0, 2, "0"), (4, 6, "0"), (4, 6, "1")]
    assert predict_segments("--threshold", 1) == []


def test_a_window_that_covers_the_video_matches_predict(recognizer, dataset):
    video = dataset / "raise-arm/s3-0.mp4"
    [segment] = recognizer.timeline(video, window=5, threshold=0)
    [best] = recognizer.predict(video, top=1)
    assert segment == Segment(0, 1.067, None, best.label, pytest.approx(best.score))


def test_windows_merge_by_person_and_label_but_not_over_gaps():
    rows = [
        (0, 1, "a", 0.6),
        (0, 2, "a", 0.5),
        (1, 1, "a", 0.8),
        (1, 2, "b", 0.5),
        (3, 1, "a", 0.9),
    ]
    windows = [
        (TimeWindow(ClipRange(track_ids=(track_id,)), start, start + 1), label, score)
        for start, track_id, label, score in rows
    ]
    assert merge_windows(windows) == [
        Segment(0, 2, 1, "a", pytest.approx(0.7)),
        Segment(0, 1, 2, "a", 0.5),
        Segment(1, 2, 2, "b", 0.5),
        Segment(3, 4, 1, "a", 0.9),
    ]


def test_render_draws_skeletons_only_for_visible_persons(run, long_video, tmp_path):
    options = ["--window", 1, "--stride", 1, "--threshold", 0, "--json", "--render"]
    result = run_jolo("predict", run, long_video, *options, tmp_path / "out.mp4")
    assert json.loads(result.stdout)["segments"]
    rendered = open_video(tmp_path / "out.mp4")
    assert rendered.size == (320, 128)
    assert rendered.timestamps == pytest.approx(np.arange(180) / 30, abs=1e-3)
    images = np.array([frame.to_rgb_array() for frame in rendered.read_frames()], np.int16)
    overlay = np.abs(images - 60).max(axis=3) > 40
    assert overlay[30][60:70, 20:40].any() and overlay[30][:12].any() and not overlay[90].any()
    original_bytes = long_video.read_bytes()
    result = run_jolo("predict", run, long_video, *options, long_video, status=1)
    assert "is the input video" in result.output
    assert long_video.read_bytes() == original_bytes


def test_a_relocated_run_predicts_without_its_shards(run, dataset, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved")
    description = json.loads((moved / "run.json").read_text())
    (moved / "run.json").write_text(json.dumps(description | {"data": "/missing"}))
    assert isinstance(Recognizer(moved).open(dataset / "squat/s0-0.mp4"), SourceReader)
    assert len(Recognizer(moved).predict(dataset / "squat/s0-0.mp4")) == 5


@pytest.mark.parametrize(
    ("backbone", "stream"),
    [
        *zip(
            sorted(BACKBONES),
            ["jfp", "bone", "joint", "joint", "jfp", "joint", "joint"],
            strict=True,
        ),
        ("stgcn", "rgb"),
    ],
)
def test_onnx_matches_pytorch_at_any_batch_size(
    shards, dataset, quick_recipe, tmp_path, backbone, stream
):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = ["--recipe", quick_recipe, "--backbone", backbone, "--stream", stream]
    run_jolo("train", "--data", shards, "--out", tmp_path, *options)
    run_jolo("export", tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / f"onnx/{stream}.onnx")
    metadata, recognizer = session.get_modelmeta().custom_metadata_map, Recognizer(tmp_path)
    assert tuple(json.loads(metadata["classes"])) == recognizer.classes
    assert json.loads(metadata["settings"])["layout"]["name"] == "jolo14"
    videos = sorted(dataset.glob("*/s3*.mp4"))
    inputs = np.float32([recognizer.inputs(video)[stream] for video in videos])
    expected = Run.open(tmp_path).load_network(stream)(torch.from_numpy(inputs)).numpy()
    for batch_size in (1, 6):
        [logits] = session.run(None, {"input": inputs[:batch_size]})
        assert logits == pytest.approx(expected[:batch_size], abs=1e-3, rel=1e-3)
