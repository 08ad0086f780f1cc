import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from models.data.loader import BatchLoader, ClipDataset
from models.data.splits import read_split
from models.recipes import Recipe, SkeletonInputConfig
from models.run import Run
from models.scoring.scores import load_scores
from models.training.lightning_module import StreamClassifier
from models.training.pretrained import load_pretrained_weights
from pipeline import Shards
from pipeline.config import FeatureConfig
from pipeline.poses.layouts import JOLO14, Layout
from pipeline.shards.format import ClipMetadata
from pipeline.shards.partitions import Partition
from pipeline.shards.writer import open_shard_writer
from tests.helpers import PROJECT_DIRECTORY, run_jolo, start_jolo, wait_until
from tests.pipeline.poses.test_formats import MaliciousPickle


def read_metrics(run):
    return json.loads((run / "metrics.json").read_text())


def are_weights_equal(first_run, second_run, stream="joint"):
    first, second = (Run.open(run).load_weights(stream) for run in (first_run, second_run))
    return all(torch.equal(first[key], second[key]) for key in first)


@pytest.fixture
def train(shards, quick_recipe, tmp_path):
    def run_train(*options, run_name="run", status=0):
        arguments = ["--data", shards, "--out", tmp_path / run_name, "--recipe", quick_recipe]
        return run_jolo("train", *arguments, *options, status=status).output

    return run_train


def test_one_command_per_stream_produces_the_same_run(train, run, tmp_path):
    for stream in ("jfp", "joint", "bone"):
        train("--stream", stream)
    assert read_metrics(tmp_path / "run") == read_metrics(run) and are_weights_equal(
        tmp_path / "run", run
    )


def test_train_shows_the_time_remaining_and_ends_with_the_next_command(
    train, tmp_path, monkeypatch
):
    clock = SimpleNamespace(monotonic=itertools.count(step=60).__next__)  # a minute per reading
    monkeypatch.setattr("models.training.progress.time", clock)
    output = train("--stream=joint", "--stream=bone", run_name="my run")
    remaining = dict(re.findall(r"(\w+, epoch \d)/3: loss .*, (\S+) remaining", output))
    assert len(remaining) == 6 and remaining["bone, epoch 3"] == "0:00:00"
    assert remaining["joint, epoch 3"] > "0:02:00"  # it counts the epochs of `bone`
    assert f" predict '{tmp_path}/my run' VIDEO --render" in output


def test_a_conflicting_configuration_never_overwrites_a_run(train, run, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    assert "seed 0, not 1" in train("--seed", 1, status=1)
    assert "schedule.epochs 3, not 1" in train("--epochs", 1, status=1)
    assert "backbone tcn, not stgcn" in train("--backbone", "stgcn", status=1)
    assert "backbone tcn, not stgcnpp" in train("--backbone", "stgcnpp", status=1)
    assert train().count("already trained") == 3 and are_weights_equal(tmp_path / "run", run)


def test_the_video_stream_can_be_added_with_a_new_config(train, run, quick_recipe, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    recipe = tmp_path / "wider.yaml"
    recipe.write_text(quick_recipe.read_text().replace("hidden: 8", "hidden: 12"))
    train("--stream", "rgb", "--recipe", recipe)
    assert list(read_metrics(tmp_path / "run")["streams"]) == ["joint", "bone", "jfp", "rgb"]
    assert "video.hidden 12, not 8" in train("--stream", "rgb", status=1)


def test_training_excludes_test_clips_and_holds_out_validation_clips(train, shards, monkeypatch):
    ids_by_epoch, generate_batches = [], BatchLoader.generate_batches

    def record_epoch(loader, indices, batch_size, seed=None):
        if seed is not None:
            ids_by_epoch.append({loader.dataset.ids[index] for index in indices})
        return generate_batches(loader, indices, batch_size, seed)

    monkeypatch.setattr(BatchLoader, "generate_batches", record_epoch)
    train("--stream", "joint")
    split = read_split(Shards(shards), None, 0.1)
    assert (
        split.validation_ids and split.test_ids and set(split.test_ids).isdisjoint(split.train_ids)
    )
    assert ids_by_epoch[0] == ids_by_epoch[1] == set(split.train_ids) - set(split.validation_ids)
    assert ids_by_epoch[2] == set(split.train_ids)


def test_the_cpu_accumulates_gradients_over_micro_batches(train, tmp_path, monkeypatch):
    micro_batches, training_step = [], StreamClassifier.training_step

    def record_step(self, batch, index):
        micro_batches.append((self.global_step, len(batch[1])))
        return training_step(self, batch, index)

    monkeypatch.setattr(StreamClassifier, "training_step", record_step)
    (recipe := tmp_path / "large.yaml").write_text("schedule: {epochs: 2, batch_size: 18}")
    train("--stream", "joint", "--recipe", recipe, "--device", "cpu")
    assert micro_batches == [(0, 9), (0, 9), (1, 9), (1, 9)]


def test_a_killed_run_resumes_to_the_same_weights(train, shards, quick_recipe, tmp_path):
    options = ["--stream", "joint", "--epochs", 12]
    arguments = ["--data", shards, "--out", tmp_path / "run", "--recipe", quick_recipe]
    with start_jolo("train", *arguments, *options) as process:
        wait_until((tmp_path / "run/streams/joint/checkpoint.ckpt").exists)
        process.kill()
    assert "resumed" in train(*options, "--workers", 1)
    train(*options, run_name="reference")
    assert are_weights_equal(tmp_path / "run", tmp_path / "reference")
    path = "streams/joint/curves.json"
    assert (tmp_path / "run" / path).read_text() == (tmp_path / "reference" / path).read_text()


def test_ctrl_c_during_a_step_is_reported(train, monkeypatch):
    def interrupt_step(*_, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would ignore later ones
    monkeypatch.setattr("models.training.lightning_module.functional.cross_entropy", interrupt_step)
    assert "Aborted!" in train("--stream=joint", status=1)


def test_a_non_finite_loss_is_an_error(train, tmp_path):
    (recipe := tmp_path / "divergent.yaml").write_text("schedule: {learning_rate: 1.0e+30}")
    assert "non-finite loss" in train("--recipe", recipe, "--stream=joint", status=1)


def write_skeleton_shards(
    directory, classes=("a", "b"), layout=JOLO14, frame_count=4, dimensions=2
):
    """Write one training clip per class, and return `directory`."""
    settings = FeatureConfig("custom", layout, dimensions)
    skeleton = np.ones((frame_count, 1, len(layout.parents), 3), np.float32)
    with open_shard_writer(directory, settings, classes, Partition()) as writer:
        for label, name in enumerate(classes):
            metadata = ClipMetadata(name, label, name, "", "default=train")
            writer.add("skeleton", metadata, skeleton, ())
        writer.finish(())
    return directory


def test_a_run_rejects_shards_whose_features_changed(train, tmp_path):
    train("--data", write_skeleton_shards(tmp_path / "old"), "--epochs", 0)
    new_shards = write_skeleton_shards(tmp_path / "new", frame_count=6)
    assert "different joint features" in train("--data", new_shards, "--epochs", 0, status=1)


def test_the_epochs_option_rescales_the_learning_rate_steps(train, tmp_path):
    recipe = tmp_path / "steps.yaml"
    recipe.write_text("schedule: {epochs: 40, steps: [20, 30]}\nskeleton: {frames: 8}")
    train("--stream", "joint", "--recipe", recipe, "--epochs", 4)
    assert Run.open(tmp_path / "run").model_config.recipe.schedule.steps == (2, 3)


@pytest.mark.parametrize(("classes", "resets_head"), [(("a", "b"), False), (("c", "d"), True)])
def test_fine_tuning_keeps_the_head_only_for_equal_classes(train, tmp_path, classes, resets_head):
    train("--data", write_skeleton_shards(tmp_path / "old"), "--epochs", 0, run_name="pretrained")
    new_shards = write_skeleton_shards(tmp_path / "new", classes)
    output = train("--data", new_shards, "--epochs", 0, "--init", tmp_path / "pretrained")
    assert "from --init" in output and ("new weights in: head" in output) == resets_head


def test_flipping_unpaired_joints_is_rejected_before_training(train, tmp_path):
    layout = Layout("unpaired", ("wrist", "thumb"), (0, 0))
    directory = write_skeleton_shards(tmp_path / "shards", layout=layout)
    (recipe := tmp_path / "mirror.yaml").write_text("skeleton: {mirror: true}")
    assert "left_X and right_X" in train("--data", directory, "--recipe", recipe, status=1)
    assert not (tmp_path / "run").exists()


def test_two_ranks_score_each_clip_exactly_once(shards, quick_recipe, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--data", shards, "--out", tmp_path, "--recipe", quick_recipe, "--device", "cpu"]
    options += ["--stream=joint", "--stream=jfp"]
    command = [*launch, *loopback, PROJECT_DIRECTORY / "cli.py", "train", *options]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output(command, text=True, timeout=240, env=environment)
    split = read_split(Shards(shards), None, 0.1)
    assert output.count("Report:") == 1
    for path, expected_ids in (
        ("scores/jfp.npz", split.test_ids),
        ("streams/jfp/validation.npz", split.validation_ids),
    ):
        scores = load_scores(tmp_path / path)
        assert scores.ids == expected_ids
        assert scores.probabilities.sum(axis=1) == pytest.approx(1, abs=1e-3)


def test_streams_of_one_modality_share_one_copy_of_the_clips(train, monkeypatch):
    loaded, load_resident_clips = [], ClipDataset.load_resident_clips

    def record_load(clips, device):
        loaded.append(clips.stream.name)
        return load_resident_clips(clips, device)

    monkeypatch.setattr(ClipDataset, "load_resident_clips", record_load)
    train("--stream=joint", "--stream=bone", "--stream=joint-motion", "--stream=jfp", "--epochs=1")
    assert loaded == ["joint", "jfp"]


def test_clips_that_exceed_the_memory_budget_train_from_the_shards(train, tmp_path, monkeypatch):
    monkeypatch.setattr("models.data.loader.get_memory_budget", lambda device: 0)
    monkeypatch.setattr(BatchLoader, "_sample_batches", None)
    for worker_count in (0, 2):
        train("--stream=joint", "--workers", worker_count, run_name=str(worker_count))
    assert are_weights_equal(tmp_path / "0", tmp_path / "2")


def test_non_default_streams_train_and_the_report_shows_attention(train, tmp_path):
    train("--stream", "rgb", "--stream", "jap", "--stream", "bone_motion", "--backbone", "ctrgcn")
    assert list(read_metrics(tmp_path / "run")["streams"]) == ["bone-motion", "jap", "rgb"]
    assert (tmp_path / "run/report.html").read_text().count('alt="Attention on') == 6
    assert "extract --modality jdp" in train("--stream", "jdp", status=1)


@pytest.fixture(scope="module")
def edge_case_shards(dataset, tmp_path_factory):
    """Two classes whose names need HTML and CSV escaping, and a test clip that has no video."""
    directory = tmp_path_factory.mktemp("edge")
    rows = [("video", "poses", "label", "split")]
    for action, label in (("squat", "<script>alert(1)</script>"), ("raise-arm", "=1+1")):
        for subject in range(4):
            stem = dataset / f"{action}/s{subject}-0"
            video = "" if (action, subject) == ("squat", 3) else f"{stem}.mp4"
            rows.append((video, f"{stem}.npz", label, "test" if subject == 3 else "train"))
    (directory / "clips.csv").write_text("\n".join(map(",".join, rows)))
    run_jolo(
        "extract", "--root", directory, "--out", directory / "shards/edge", "--modality", "jfp"
    )
    return directory / "shards/edge"


def test_default_options_with_two_classes_and_a_missing_modality(edge_case_shards, monkeypatch):
    monkeypatch.chdir(edge_case_shards.parent.parent)
    run_jolo("train", "--epochs", 1)
    run = edge_case_shards.parent.parent / "runs/edge"
    metrics = read_metrics(run)
    assert metrics["streams"]["jfp"]["lacking"] == 1
    assert metrics["fused"]["clips"] == 2 and metrics["fused"]["top5"] == 1
    html = (run / "report.html").read_text()
    assert "<script" not in html and "&lt;script&gt;" in html
    csv_text = (run / "scores.csv").read_text()
    assert "=1+1" in csv_text and ",=1+1" not in csv_text


def test_fine_tuning_keeps_the_backbone_and_resets_the_head(run, edge_case_shards, tmp_path):
    options = ["--data", edge_case_shards, "--out", tmp_path, "--init", run, "--epochs", 0]
    assert "new weights in: head" in run_jolo("train", *options).output
    old, new = (Run.open(directory).load_weights("jfp") for directory in (run, tmp_path))
    changed_keys = {key for key in old if not torch.equal(old[key], new[key])}
    assert changed_keys == {"body.head.weight", "body.head.bias"}


@pytest.mark.parametrize("flip", [True, False])
def test_fine_tuning_flips_only_if_the_new_recipe_does(run, flip):
    pretrained = load_pretrained_weights(run)
    recipe = Recipe(skeleton=SkeletonInputConfig(frames=5, mirror=not flip))
    pretrained = replace(pretrained, model_config=replace(pretrained.model_config, recipe=recipe))
    adapted = pretrained.adapt_recipe(Recipe(skeleton=SkeletonInputConfig(mirror=flip)))
    assert (adapted.skeleton.frames, adapted.skeleton.mirror) == (5, flip)


def test_checkpoints_never_run_code(train, run, tmp_path):
    payload = MaliciousPickle(tmp_path / "ran")
    torch.save({"state_dict": {}, "meta": payload}, tmp_path / "external.pth")
    assert "external.pth: not a" in train("--init", tmp_path / "external.pth", status=1)
    shutil.copytree(run, tmp_path / "run")
    (tmp_path / "run/streams/joint/weights.safetensors").unlink()
    torch.save({"state_dict": payload}, tmp_path / "run/streams/joint/checkpoint.ckpt")
    assert "checkpoint.ckpt: corrupt" in train(status=1) and not payload.path.exists()
