"""Tests on real files, which run when JOLO_TEST_DATA names a directory of them."""

import shutil
from collections import Counter

import numpy as np
import pytest

from benchmarks.flow import compute_mean_error, create_affine_warps, load_rubberwhale_tiles
from pipeline import Shards
from pipeline.datasets import load_dataset, ntu
from pipeline.datasets.options import DatasetOptions
from pipeline.poses.estimators.mediapipe import MediaPipeEstimator
from pipeline.poses.formats.reader import read_poses
from pipeline.poses.layouts import JOLO14
from pipeline.poses.track_selection import TrackedPoses
from tests.helpers import create_kinect_body, format_ntu_skeleton, run_jolo

DRINKING_SAMPLE = "S001C001P001R001A001"


def test_ntu_extracts_with_either_reader(real, tmp_path):
    for reader in ("av", "decord"):
        options = ["--root", real / "ntu", "--out", tmp_path / reader, "--reader", reader]
        assert "no video: 11 jfp" in run_jolo("extract", "--dataset", "ntu60", *options).output
    av, decord = Shards(tmp_path / "av"), Shards(tmp_path / "decord")
    assert [av.read(i).shape[1] for i in av.ids] == [1 + (int(i[-3:]) >= 50) for i in av.ids]
    first, second = (shards.read(DRINKING_SAMPLE, "jfp").astype(float) for shards in (av, decord))
    assert first.shape == (51, 1, 14, 8, 8, 2) and np.median(np.abs(first - second)) < 0.03


def test_ntus_splits_are_the_official_ones(real):
    lists = {
        name: set((real / f"ntu-lists/ntu60-{name}-test.txt").read_text().split())
        for name in ("xsub", "xview")
    }
    missing = set((real / "ntu-lists/missing-skeletons.txt").read_text().split())
    # Every sample is camera 1's with one of the three camera numbers.
    known = lists["xsub"] | lists["xview"] | {name for name in missing if int(name[1:4]) <= 17}
    samples = {f"{name[:7]}{camera}{name[8:]}" for name in known for camera in "123"} - missing
    assert len(samples) == 56_578
    for name, listed in lists.items():
        assert {
            s for s in samples if f"{name}=test" in ntu.format_splits(s, 60)
        } == listed - missing
    # NTU-120's published test counts, with and without the missing samples, differ by these.
    missing_counts = Counter(
        subset for name in missing for subset in ntu.format_splits(name, 120).split()
    )
    assert (missing_counts["xsub=test"], missing_counts["xset=test"]) == (
        51_120 - 50_919,
        59_760 - 59_477,
    )


def test_openpose_anchors_on_ntu(real, tmp_path):
    root = shutil.copytree(real / "ntu-openpose", tmp_path / "ntu", copy_function=shutil.copyfile)
    root.chmod(0o755)
    for video in root.glob("*.avi"):
        (root / f"{video.name[:20]}.skeleton").write_text(
            format_ntu_skeleton([[(1, create_kinect_body(0))]] * 77)
        )
    run_jolo(
        "extract", "--dataset", "ntu60", "--root", root, "--poses", root, "--out", tmp_path / "out"
    )
    shards = Shards(tmp_path / "out")
    hug, throw = (shards.read(clip, "jfp") for clip in shards.ids)
    assert (hug.shape[:2], throw.shape[:2]) == ((37, 2), (38, 1))
    assert hug.any(axis=(2, 3, 4, 5)).all() and throw.any(axis=(2, 3, 4, 5)).all()


def test_tracks_of_hugging_persons_do_not_swap(real):
    tracked = TrackedPoses.from_poses(
        read_poses(real / "ntu-openpose/S004C002P003R001A055_rgb.json")
    )
    keypoints = tracked.select_tracks(
        slice(None), tracked.select_valid_tracks(slice(None))
    ).keypoints
    mean_x = np.nanmean(keypoints[..., 0], axis=2)
    assert keypoints.shape[1] == 2 and abs(np.sign(mean_x[:, 0] - mean_x[:, 1]).sum()) == 76


@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [
        ("utd-mhad", {"xsub=train": 431, "xsub=test": 430}),
        ("nw-ucla", {"xview=train": 1020, "xview=test": 464}),
    ],
)
def test_small_benchmarks_have_their_published_sizes(real, name, expected_counts):
    assert (
        Counter(clip.splits for clip in load_dataset(name, DatasetOptions(real / name)).clips)
        == expected_counts
    )


def test_utd_joints_project_onto_the_body(real, tmp_path):
    options = ["--root", real / "utd-mhad", "--out", tmp_path, "--limit", 4, "--modality", "jdp"]
    run_jolo("extract", "--dataset", "utd-mhad", *options, "--modality", "jfp", "--modality", "rgb")
    shards = Shards(tmp_path)
    centers = np.concatenate(
        [shards.read(i, "jdp")[1:, 0, :, 3:5, 3:5].ravel() for i in shards.ids]
    )
    assert np.mean(centers < 0.9) > 0.9 and len(shards.ids_with("jfp")) == 4


def test_kinetics_skeleton_samples(real, tmp_path):
    run_jolo("extract", "--dataset", "kinetics400", "--root", real / "kinetics", "--out", tmp_path)
    shards = Shards(tmp_path)
    assert len(shards.classes) == 400 and shards.classes.index("motorcycling") == 199
    assert len(shards.ids) == 5 and shards.read("cU1fyH2QssA").shape == (299, 2, 18, 3)


@pytest.mark.parametrize(
    ("path", "layout", "frames"),
    [("openpose", "body25", 90), ("alphapose/alphapose-results.json", "halpe26", 809)],
)
def test_estimator_output_files_are_read_and_tracked(real, path, layout, frames):
    poses = read_poses(real / path)
    tracked = TrackedPoses.from_poses(poses)
    main = tracked.track_ids == tracked.select_valid_tracks(slice(None))[0]
    assert (poses.layout.name, len(poses)) == (layout, frames)
    assert main.sum() > 0.9 * (tracked.track_ids >= 0).any(axis=1).sum()


@pytest.mark.parametrize("create_case", [load_rubberwhale_tiles, create_affine_warps])
def test_flow_is_as_accurate_as_opencvs(real, create_case):
    case = [array[::3] for array in create_case(real)]
    assert compute_mean_error("fused", *case) <= 1.05 * compute_mean_error("opencv", *case)


def test_mediapipe_matches_the_kinects_joints_and_its_poses_are_cached(
    real, tmp_path, monkeypatch, inline_workers
):
    pytest.importorskip("ai_edge_litert")
    monkeypatch.setenv("JOLO_POSE_MODEL", str(real / "pose-model"))
    (tmp_path / "clips/drink").mkdir(parents=True)
    video = shutil.copyfile(
        real / f"ntu/nturgb+d_rgb/{DRINKING_SAMPLE}_rgb.avi", tmp_path / "clips/drink/a.avi"
    )
    run_jolo("extract", "--root", tmp_path / "clips", "--out", tmp_path / "out")
    assert Shards(tmp_path / "out").read("drink/a", "jfp").shape == (51, 1, 14, 8, 8, 2)

    monkeypatch.setattr(MediaPipeEstimator, "estimate_poses", None)  # they are cached
    assert "103 of 103" in run_jolo("pose", video).output
    estimated, kinect = (
        read_poses(path).convert_layout(JOLO14).keypoints[:, 0]
        for path in (
            video.with_suffix(".npz"),
            real / f"ntu/nturgb+d_skeletons/{DRINKING_SAMPLE}.skeleton",
        )
    )
    distances = np.nanmedian(np.linalg.norm(estimated - kinect, axis=-1), axis=0)
    assert distances.mean() < 20  # pixels, on a person 350 high
    # The Kinect loses the right wrist, and MediaPipe does not.
    assert np.delete(distances, JOLO14.joints.index("right_wrist")).max() < 25
