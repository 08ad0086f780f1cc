"""After any failure or interruption, a rerun of `extract` stores every clip exactly once."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections import Counter

import h5py
import numpy as np
import pytest

from pipeline import JoloError, Shards
from pipeline.shards.format import FORMAT_VERSION
from pipeline.utils.files import format_csv
from pipeline.utils.process_pool import WorkerPool, count_usable_cores
from tests.helpers import (
    PROJECT_DIRECTORY,
    create_standing_poses,
    read_failures,
    run_jolo,
    save_poses,
    start_jolo,
    wait_until,
    write_tiny_dataset,
)


def run_extract(directory, *options, output_name="out", status=0):
    paths = ["--root", directory / "clips", "--out", directory / output_name]
    return run_jolo("extract", *paths, "--workers", 1, *options, status=status).output


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """A directory with six clips in `clips` and their complete shards in `out`."""
    directory = tmp_path_factory.mktemp("baseline")
    clip_directory = write_tiny_dataset(directory / "clips", 6)
    run_jolo("extract", "--root", clip_directory, "--out", directory / "out")
    return directory


@pytest.fixture
def workspace(baseline, tmp_path):
    """A writable copy of `baseline`."""
    shutil.copytree(baseline, tmp_path, dirs_exist_ok=True)
    return tmp_path


def count_stored_rows(directory, modality="jfp"):
    """Count the rows of each clip id, using h5py directly."""
    counts = Counter()
    for path in directory.glob(f"{modality}-*.h5"):
        with h5py.File(path) as file:
            counts.update(clip_id.decode() for clip_id in file["clips"]["id"])
    return counts


def read_shard_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.h5")}


def assert_same_features(actual_directory, expected_directory):
    actual, expected = Shards(actual_directory), Shards(expected_directory)
    actual.require_complete()
    for modality in ("skeleton", "jfp"):
        assert count_stored_rows(actual_directory, modality) == Counter(expected.ids)
        for clip_id in expected.ids:
            assert np.array_equal(actual.read(clip_id, modality), expected.read(clip_id, modality))


def test_a_rerun_is_a_no_op_and_a_new_modality_preserves_existing_shards(workspace):
    original_files = read_shard_files(workspace / "out")
    assert "already done: 6" in run_extract(workspace)
    assert read_shard_files(workspace / "out") == original_files
    run_extract(workspace, "--modality", "jap")
    assert original_files.items() < read_shard_files(workspace / "out").items()
    assert len(Shards(workspace / "out").ids_with("jap")) == 6


def test_added_and_changed_clips_are_extracted(workspace):
    save_poses(workspace / "clips/class0/0000.npz", create_standing_poses(8, 20, 24, 0.3))
    for path in list(workspace.glob("clips/class1/0001.*")):
        shutil.copy(path, path.with_stem("new"))
    assert "extracted: 2 frames, 2 jfp, 2 skeleton" in run_extract(workspace)
    run_extract(workspace, output_name="fresh")
    assert_same_features(workspace / "out", workspace / "fresh")


def test_a_new_label_needs_no_extraction(workspace):
    rows = [f"class{i % 2}/000{i}.mp4,{'xyz'[i % 3]}" for i in range(6)]
    (workspace / "clips/clips.csv").write_text("video,label\n" + "\n".join(rows))
    assert "extracted: nothing" in run_extract(workspace)
    shards = Shards(workspace / "out")
    assert shards.classes == ("x", "y", "z") and shards.entry("class1/0005").label == "z"


def test_clips_with_missing_sources_are_kept_until_pruned(workspace):
    for name in ("class0/0000.mp4", "class0/0000.npz", "class1/0001.mp4"):
        (workspace / "clips" / name).unlink()
    assert "missing sources: 2" in run_extract(workspace)
    assert len(Shards(workspace / "out").ids_with("jfp")) == 6
    run_extract(workspace, "--prune")
    assert count_stored_rows(workspace / "out", "skeleton").total() == 5
    assert count_stored_rows(workspace / "out", "jfp").total() == 4


def test_prune_deletes_nothing_if_the_root_is_empty(workspace):
    original_files = read_shard_files(workspace / "out")
    shutil.rmtree(workspace / "clips")
    (workspace / "clips").mkdir()
    run_extract(workspace, "--prune", status=1)
    assert read_shard_files(workspace / "out") == original_files


@pytest.mark.parametrize("options", [("--patch-size", 20), ("--flow", "opencv")])
def test_incompatible_settings_are_rejected(workspace, options):
    original_files = read_shard_files(workspace / "out")
    assert "was extracted with" in run_extract(workspace, *options, status=1)
    assert read_shard_files(workspace / "out") == original_files
    Shards(workspace / "out").require_complete()


def test_corrupt_sources_are_reported_and_retried(workspace, baseline):
    video, poses = workspace / "clips/class0/0000.mp4", workspace / "clips/class1/0001.npz"
    video.write_bytes(b"")
    poses.write_bytes(poses.read_bytes()[:300])
    assert "over 5%" in run_extract(workspace, status=1)
    reasons = read_failures(workspace / "out")
    assert "empty" in reasons["class0/0000"] and "malformed pose file" in reasons["class1/0001"]
    shards = Shards(workspace / "out")
    assert (len(shards.ids), len(shards.ids_with("jfp"))) == (5, 4)

    shutil.copytree(baseline / "clips", workspace / "clips", dirs_exist_ok=True)
    run_extract(workspace)
    assert not read_failures(workspace / "out")
    assert_same_features(workspace / "out", baseline / "out")


def test_a_failure_rate_at_the_limit_is_accepted(tmp_path):
    (write_tiny_dataset(tmp_path / "clips", 20) / "class0/0000.mp4").write_bytes(b"corrupt")
    assert "failed: 1" in run_extract(tmp_path)


def test_a_decoder_timeout_fails_one_clip_and_keeps_its_skeleton(workspace):
    (video := workspace / "clips/class0/0000.mp4").unlink()
    video.mkdir()
    os.mkfifo(video / "0.png")  # opening it blocks indefinitely
    csv_text = "video,label\nclass0/0000.mp4,a\nclass1/0001.mp4,b\n"
    (workspace / "clips/clips.csv").write_text(csv_text)
    run_extract(workspace, "--timeout", 6, output_name="fresh", status=1)
    assert read_failures(workspace / "fresh") == {"class0/0000": "timed out: no progress for 6 s"}
    shards = Shards(workspace / "fresh")
    assert len(shards.ids) == 2 and shards.ids_with("jfp") == ["class1/0001"]


def crash_on_item_three(item):
    if item == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return item


def test_a_worker_crash_fails_only_one_item():
    with WorkerPool(crash_on_item_three, 2) as pool:
        results = dict(pair for completed in pool.map_unordered(range(12)) for pair in completed)
    assert "crashed" in str(results.pop(3)) and results == {n: n for n in range(12) if n != 3}


@pytest.mark.parametrize("position", [0.0, 0.02, 0.9, "truncated"])
def test_a_corrupt_shard_is_reported_and_rebuilt(workspace, baseline, position):
    path = next((workspace / "out").glob("jfp-*.h5"))
    content = bytearray(path.read_bytes())
    if position == "truncated":
        del content[-100:]
    else:
        start = int(position * len(content))
        content[start : start + 600] = b"\xaa" * 600
    path.write_bytes(content)
    with pytest.raises(JoloError, match=f"{path.name}: corrupt"):
        shards = Shards(workspace / "out")
        for clip_id in shards.ids:
            shards.read(clip_id, "jfp")
    assert f"rebuilt: {path.name}" in run_extract(workspace)
    assert_same_features(workspace / "out", baseline / "out")


def test_a_newer_format_version_is_rejected_and_not_modified(workspace):
    with h5py.File(next((workspace / "out").glob("jfp-*.h5")), "r+") as file:
        file.attrs["format_version"] = FORMAT_VERSION + 1
    original_files = read_shard_files(workspace / "out")
    assert "Upgrade" in run_extract(workspace, status=1)
    assert read_shard_files(workspace / "out") == original_files


def test_partitions_cover_the_dataset_and_training_requires_all_of_them(workspace):
    paths = ["--root", workspace / "clips", "--out", workspace / "parts"]
    processes = [start_jolo("extract", *paths, "--part", part) for part in ("1/3", "2/3")]
    assert [process.wait() for process in processes] == [0, 0]
    result = run_jolo("train", "--data", workspace / "parts", "--out", workspace / "run", status=1)
    assert "part 0/3 is missing" in result.output
    run_extract(workspace, "--part", "3/3", output_name="parts")
    assert_same_features(workspace / "parts", workspace / "out")
    assert "already done: 6" in run_extract(workspace, output_name="parts")


def test_a_missing_shard_prevents_training(workspace):
    next((workspace / "out").glob("jfp-*.h5")).unlink()
    result = run_jolo("train", "--data", workspace / "out", "--out", workspace / "run", status=1)
    assert "is missing" in result.output


def test_a_concurrent_extraction_is_rejected(workspace):
    with (workspace / "out/.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another extraction" in run_extract(workspace, status=1)


def test_locks_are_optional_and_reading_writes_nothing(workspace, monkeypatch):
    def raise_enolck(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    with next((workspace / "out").glob("jfp-*.h5")).open() as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)  # HDF5 file locking would now fail
        monkeypatch.setattr(fcntl, "flock", raise_enolck)
        assert "already done: 6" in run_extract(workspace)
        paths = [workspace / "out", *(workspace / "out").iterdir()]
        mtimes = [path.stat().st_mtime_ns for path in paths]
        assert len(Shards(workspace / "out").read("class0/0000", "jfp")) == 3
    assert mtimes == [path.stat().st_mtime_ns for path in paths]


@pytest.fixture(scope="module")
def large_baseline(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large_baseline")
    clip_directory = write_tiny_dataset(directory / "clips", 80, 16)
    run_jolo("extract", "--root", clip_directory, "--out", directory / "reference")
    return directory


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=str)
def test_an_interrupted_run_leaves_valid_shards_and_no_workers(large_baseline, signal_number):
    directory = large_baseline / f"out{signal_number}"
    program = (
        "import cli, signal, pipeline.shards.writer as writer\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it\n"
        "writer.FLUSH_SECONDS = 0.05\n"
        "cli.main()\n"
    )
    options = ["--root", large_baseline / "clips", "--out", directory, "--workers", "1"]
    command = [sys.executable, "-c", program, "extract", *options]
    process = subprocess.Popen(command, cwd=PROJECT_DIRECTORY, stderr=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: len(list(directory.glob("jfp-*.h5"))) > 1)
        process.send_signal(signal_number)
        # Workers inherit the pipe, so EOF implies that they have exited.
        assert "Traceback" not in process.communicate(timeout=60)[1]
    finally:
        process.kill()
    shards = Shards(directory)
    arrays = [shards.read(clip_id, "jfp") for clip_id in shards.ids_with("jfp")]
    assert 0 < len(arrays) < 80
    with pytest.raises(JoloError, match="unfinished"):
        shards.require_complete()
    output = run_extract(large_baseline, output_name=directory.name)
    assert f" {80 - len(arrays)} jfp" in output
    assert_same_features(directory, large_baseline / "reference")
    assert not list(directory.glob(".*.tmp"))


def test_a_failed_write_leaves_valid_shards(large_baseline):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    directory = large_baseline / "full"
    options = ["--root", large_baseline / "clips", "--out", directory]
    process = start_jolo("extract", *options, preexec_fn=limit_file_size)
    output = process.communicate()[0]
    assert process.returncode == 1 and "File too large" in output and "Traceback" not in output
    assert not Shards(directory).ids_with("jfp") and not list(directory.glob(".*.tmp"))
    run_extract(large_baseline, output_name="full")
    assert_same_features(directory, large_baseline / "reference")


def test_the_core_count_respects_the_slurm_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert count_usable_cores() == 1


def test_csv_cells_are_escaped_against_formula_injection():
    assert format_csv([["=1+1", "@x", "a-b", -2.5]]) == "'=1+1,'@x,a-b,-2.5\n"
