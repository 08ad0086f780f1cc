"""Stored features follow the content of their sources, and are never lost or mixed."""

import os
import shutil

import numpy as np
import pytest

from pipeline import Shards
from pipeline.extraction.workers import CpuWorker
from pipeline.shards.partitions import Partition
from pipeline.utils.digests import hash_values
from tests.helpers import PROJECT_DIRECTORY, create_standing_poses, save_poses, write_tiny_dataset

pytestmark = pytest.mark.usefixtures("stub_estimator")


@pytest.fixture
def root(tmp_path, extract):
    extract(write_tiny_dataset(tmp_path / "clips", 4))
    return tmp_path / "clips"


def test_new_content_with_the_same_size_and_time_is_extracted(root, extract):
    path = root / "class0/0000.npz"
    stat, poses = path.stat(), create_standing_poses(8, 33, 24, 0.4)
    os.utime(save_poses(path, poses), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    output, shards = extract(root)
    assert "extracted: 1 frames, 1 jfp, 1 skeleton" in output
    assert np.array_equal(shards.read("class0/0000")[..., :2], poses)


def test_a_copied_root_is_not_extracted_again(root, extract, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copyfile)
    assert "already done: 4" in extract(copy)[0]


@pytest.mark.parametrize("has_same_ids", [True, False])
def test_a_second_root_is_refused_unless_it_replaces_the_first(
    root, extract, tmp_path, has_same_ids
):
    names = [f"class{i % 2}/{i:04}" if has_same_ids else f"other{i % 2}/{i}" for i in range(4)]
    for index, name in enumerate(names):
        save_poses(tmp_path / f"second/{name}.npz", create_standing_poses(8, 70 + index))
    output, shards = extract(tmp_path / "second", status=1)
    shards.require_complete()
    assert "contains another dataset" in output and shards.read("class0/0000")[0, 0, 0, 0] == 30
    shards = extract(tmp_path / "second", "--prune")[1]
    assert shards.ids == sorted(names) and not shards.ids_with("jfp")


@pytest.mark.parametrize("suffix", ["npz", "mp4"])
def test_a_deleted_source_never_replaces_stored_features(root, extract, suffix):
    expected = Shards(root.parent / "shards").read("class0/0000")
    (root / f"class0/0000.{suffix}").unlink()
    output, shards = extract(root)
    assert "missing sources: 1" in output and "extracted: nothing" in output
    assert np.array_equal(shards.read("class0/0000"), expected) and len(shards.ids_with("jfp")) == 4
    entry = extract(root, "--prune")[1].entry("class0/0000")
    assert (entry.estimator, entry.frame_size) == (
        ("mediapipe-1", (64, 48)) if suffix == "npz" else ("", (0, 0))
    )


def test_a_moved_clip_and_an_edited_range_leave_no_copy(root, extract):
    for path in list(root.glob("class0/0000.*")):
        path.rename(root / "class1" / path.name)
    assert extract(root)[1].ids == ["class0/0002", "class1/0000", "class1/0001", "class1/0003"]
    for end in (0.2, 0.25):
        (root / "clips.csv").write_text(f"video,label,end\nclass1/0000.mp4,a,{end}\n")
        ids = extract(root)[1].ids
    assert [clip_id for clip_id in ids if "0000" in clip_id] == ["class1/0000@0-0.25"]


def test_a_failed_clip_is_stored_with_its_reason_until_it_succeeds_or_is_removed(tmp_path, extract):
    root = write_tiny_dataset(tmp_path / "clips", 4)
    for name in ("class0/0000", "class1/0001"):
        save_poses(root / f"{name}.npz", np.full((8, 1, 14, 2), np.nan))
    shards = extract(root, "--modality", "jfp", status=1)[1]
    assert (len(shards.ids), len(shards.listed_ids)) == (2, 4)
    assert shards.entry("class0/0000").label == "class0"
    assert "no person" in shards.get_failure_reason("class0/0000")
    save_poses(root / "class0/0000.npz", create_standing_poses(8, 33, 24, 0.4))
    for path in list(root.glob("class1/0001.*")):
        path.unlink()
    shards = extract(root)[1]
    assert shards.listed_ids == shards.ids == ["class0/0000", "class0/0002", "class1/0003"]
    assert not list(shards.directory.glob("failure-*"))


def test_another_estimator_version_invalidates_poses_and_features(
    tmp_path, extract, stub_estimator
):
    root = write_tiny_dataset(tmp_path / "clips", 2)
    for path in list(root.glob("*/*.npz")):
        path.unlink()
    first = extract(root)[1].read("class0/0000")
    stub_estimator.version = 2
    shards = extract(root)[1]
    assert shards.entry("class0/0000").estimator == "mediapipe-2"
    assert shards.read("class0/0000")[..., 0] == pytest.approx(first[..., 0] + 1)


def test_format_1_shards_are_upgraded_by_extraction(tmp_path, extract):
    reference = PROJECT_DIRECTORY / "tests/released/format-1/reference"
    released = Shards(shutil.copytree(reference / "shards/custom", tmp_path / "shards"))
    expected = {clip_id: released.read(clip_id) for clip_id in released.ids}
    root = shutil.copytree(reference / "clips/custom", tmp_path / "clips")
    (root / "a.npz").unlink()
    shards = extract(root, "--crop-size", 32)[1]
    assert shards.ids == shards.ids_with("rgb") == list(expected)
    for clip_id, skeleton in expected.items():
        assert np.array_equal(shards.read(clip_id), skeleton, equal_nan=True)
        assert bool(shards.entry(clip_id).content) != clip_id.startswith("a")


def test_the_value_hash_is_that_of_format_1():
    assert hash_values("1@2", (0, None), None) == 14652964404767087049


def test_a_clip_that_moves_between_partitions_is_in_one_subset_once(root, extract):
    new_id = next(
        f"class1/new{i}"
        for i in range(9)
        if len({Partition(0, 2).contains_clip(n) for n in (f"class1/new{i}", "class0/0000")}) == 2
    )
    shutil.rmtree(root.parent / "shards")
    for part in ("0/2", "1/2"):
        extract(root, "--part", part)
    for path in list(root.glob("class0/0000.*")):
        path.rename(root / f"{new_id}{path.suffix}")
    for part in ("0/2", "1/2"):
        shards = extract(root, "--part", part)[1]
    assert shards.list_superseded_ids() == {"class0/0000"}


def test_a_crashed_worker_keeps_the_format_1_features_that_it_would_replace(
    tmp_path, extract, monkeypatch
):
    reference = PROJECT_DIRECTORY / "tests/released/format-1/reference"
    expected_ids = Shards(shutil.copytree(reference / "shards/custom", tmp_path / "shards")).ids
    monkeypatch.setattr(CpuWorker, "__call__", None)
    shards = extract(reference / "clips/custom", "--crop-size", 32, status=1)[1]
    assert shards.ids == shards.ids_with("jfp") == expected_ids


def test_a_pruned_clip_that_is_still_listed_is_a_failure(root, extract):
    (root / "clips.csv").write_text("poses,label\nclass0/0000.npz,a\nclass1/0001.npz,b\n")
    extract(root, "--prune")
    (root / "class0/0000.npz").unlink()
    shards = extract(root, "--prune", status=1)[1]
    assert (shards.ids, len(shards.listed_ids)) == (["class1/0001"], 2)
