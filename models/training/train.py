"""Training entry point: resolves a run's configuration, then fits its unfinished streams."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models.appearance.encoder import AppearanceEncoder
from models.backbones.registry import get_backbone_entry
from models.data.loader import BatchLoader, ClipDataset
from models.data.splits import Split, read_split
from models.devices import is_first_rank, release_memory, resolve_torch_device, select_rank_device
from models.recipes import AppearanceConfig, Recipe, apply_overrides, resolve_recipe_defaults
from models.run import Run
from models.scoring.fusion_fitting import FUSION_FITTERS
from models.stream_names import APPEARANCE, STREAM_MODALITIES, parse_stream_name
from models.streams import ModelConfig, StreamNetwork
from models.training.builtin_recipes import RECIPES, read_recipe, select_default_backbone
from models.training.fit_appearance import fit_appearance
from models.training.fit_stream import fit_stream
from models.training.flip_safety import find_flip_obstacle
from models.training.pretrained import PretrainedWeights, load_pretrained_weights
from models.training.progress import RunProgress
from models.training.run_validation import compute_digest, initialize_run_directory
from models.transforms.packing import PackedClips
from pipeline.config import MAX_PERSONS
from pipeline.errors import JoloError
from pipeline.shards.reader import Shards
from pipeline.utils.files import acquire_file_lock


@dataclass(frozen=True)
class TrainOptions:
    """The user's options. `None` and an empty sequence select the default."""

    streams: Sequence[str] = ()
    backbone: str | None = None
    split: str | None = None
    recipe: str | Path = "default"
    epochs: int | None = None
    seed: int = 0
    init: Path | None = None
    encoder: str | None = None


def _log_message(message: str) -> None:
    if is_first_rank():
        print(message, file=sys.stderr)


def train_run(
    shard_directory: Path,
    output_directory: Path,
    options: TrainOptions = TrainOptions(),
    *,
    device: str = "auto",
    worker_count: int | None = None,
) -> Run:
    """Train, resume or extend the run in `output_directory`."""
    torch_device = select_rank_device(resolve_torch_device(device))
    shards = Shards(shard_directory)
    shards.require_complete()
    pretrained = load_pretrained_weights(options.init) if options.init else None
    run, split, streams = _resolve_run_config(
        shards, output_directory, options, pretrained, torch_device
    )
    initialize_run_directory(run, shards, split, streams, pretrained.run if pretrained else None)
    _log_message(
        f"{run.model_config.backbone} on {torch_device.type}, split {split.name}: "
        f"{len(split.train_ids):,} training, {len(split.validation_ids):,} validation and "
        f"{len(split.test_ids):,} test clips"
    )
    if split.leaked_ids:
        _log_message(
            f"{len(split.leaked_ids):,} clips, such as {split.leaked_ids[0]}, are not trained on, "
            "because they duplicate or overlap test or validation clips"
        )
    progress = RunProgress(run, [name for name in streams if name not in run.streams])
    ids = list(dict.fromkeys((*split.train_ids, *split.validation_ids)))
    resident_clips: dict[str, PackedClips | None] = {}  # of the last modality, for its next stream
    for name in streams:
        lock_path = run.get_stream_directory(name) / ".lock"
        busy_message = f"{lock_path.parent}: another job is training this stream"
        with acquire_file_lock(lock_path, busy_message) if is_first_rank() else nullcontext():
            if name in run.streams:
                _log_message(f"{name}: already trained")
                continue
            if name == APPEARANCE:
                resident_clips.clear()
                release_memory()
                if is_first_rank():
                    _log_message(
                        f"{name}: a linear head on {run.model_config.recipe.appearance.encoder}"
                    )
                    fit_appearance(run, shards, split, torch_device)
                continue
            network, status = _initialize_network(run, name, pretrained)
            modality = STREAM_MODALITIES[name]
            if missing_ids := set(split.train_ids) - set(shards.ids_with(modality)):
                status += f"; {len(missing_ids):,} training clips have no {modality}"
            _log_message(f"{name}: {run.get_stream(name).schedule.epochs} epochs, {status}")
            clips = ClipDataset(shards, run.get_stream(name), ids)
            if modality not in resident_clips and clips.stream.schedule.epochs:
                resident_clips.clear()
                resident_clips[modality] = clips.load_resident_clips(torch_device)
            loader = BatchLoader(clips, torch_device, resident_clips.get(modality), worker_count)
            fit_stream(run, network, loader, split, progress)
            del loader  # so that clearing `resident_clips` frees them
    return run


def _initialize_network(
    run: Run, name: str, pretrained: PretrainedWeights | None
) -> tuple[StreamNetwork, str]:
    """Return the stream's network and a description of where its weights come from."""
    torch.manual_seed(run.seed)
    has_weights = pretrained and name in pretrained.weights
    network = run.get_stream(name).build_network(load_pretrained_encoder=not has_weights)
    status = pretrained.load_into(network, name, run.model_config) if pretrained else "from scratch"
    is_resumed = (run.get_stream_directory(name) / "checkpoint.ckpt").exists()
    return network, "resumed" if is_resumed else status


def _resolve_run_config(
    shards: Shards,
    directory: Path,
    options: TrainOptions,
    pretrained: PretrainedWeights | None,
    device: torch.device,
) -> tuple[Run, Split, list[str]]:
    recipe_name, overrides = read_recipe(options.recipe)
    clip_count = len(read_split(shards, options.split, holdout_fraction=0).train_ids)
    backbone = options.backbone or (
        pretrained.backbone
        if pretrained
        else select_default_backbone(recipe_name, clip_count, shards.settings.dimensions)
    )
    get_backbone_entry(backbone)  # rejects an unknown name before the run directory is created
    if pretrained and pretrained.backbone != backbone:
        raise JoloError(f"{options.init}: has backbone {pretrained.backbone}, not {backbone}")
    recipe = RECIPES[recipe_name](backbone, shards.settings)
    if pretrained:
        recipe = pretrained.adapt_recipe(recipe)
    recipe = apply_overrides(recipe, overrides, options.recipe)
    if (
        recipe.skeleton.mirror or recipe.patches.mirror
    ):  # reject unpaired joints before the run directory is created
        _ = shards.settings.layout.flip_indices
    split = read_split(
        shards, options.split, recipe.holdout if recipe.fusion in FUSION_FITTERS else 0
    )
    skeleton_ids = set(split.train_ids).intersection(shards.ids)
    shapes = np.array([shards.shape(clip_id)[:2] for clip_id in skeleton_ids] or [(1, 1)])
    recipe = resolve_recipe_defaults(recipe, clip_count, float(np.median(shapes[:, 0])))
    recipe = _rescale_schedules(recipe, options.epochs)
    # Patches from separate anchor poses may contain a second person that the skeletons do not.
    use_max_persons = recipe.count_absent or shards.settings.anchor_poses
    person_count = MAX_PERSONS if use_max_persons else int(shapes[:, 1].max())
    person_count = max(person_count, pretrained.person_count if pretrained else 1)
    streams = _select_streams(shards, split, options, recipe_name, pretrained)
    appearance = recipe.appearance
    if options.encoder and options.encoder != appearance.encoder:
        appearance = replace(appearance, encoder=options.encoder, revision=None, feature_count=None)
    appearance = _resolve_appearance(appearance, directory, APPEARANCE in streams, device)
    recipe = replace(recipe, appearance=appearance)
    model_config = ModelConfig(shards.settings, shards.classes, backbone, recipe, person_count)
    model_config = _resolve_flips(shards, split, model_config)
    digest = compute_digest(
        (i, shards.entry(i).label) for i in (*split.train_ids, *split.validation_ids)
    )
    provenance = (split.name, options.seed, pretrained.digest if pretrained else None, digest)
    return Run(directory, model_config, shards.directory.absolute(), *provenance), split, streams


def _resolve_flips(shards: Shards, split: Split, config: ModelConfig) -> ModelConfig:
    """Set each `mirror` that is None. Patches are flipped only if the skeletons may be too."""
    obstacle = None
    for key, stream_name in (("skeleton", "joint"), ("patches", "jfp")):
        if (inputs := getattr(config.recipe, key)).mirror is not None:
            continue
        mirror = not obstacle and STREAM_MODALITIES[stream_name] in shards.modalities
        if mirror and (
            obstacle := find_flip_obstacle(shards, split.train_ids, config, stream_name)
        ):
            _log_message(f"{stream_name}: no horizontal flips, because {obstacle}")
        changes: Any = {key: replace(inputs, mirror=mirror and not obstacle)}
        config = replace(config, recipe=replace(config.recipe, **changes))
    return config


def _resolve_appearance(
    config: AppearanceConfig, directory: Path, is_used: bool, device: torch.device
) -> AppearanceConfig:
    """Keep the revision that the run in `directory` has pinned, or else pin the current one."""
    if Path(config.encoder).is_dir():
        config = replace(config, encoder=os.path.abspath(config.encoder))
    if (directory / "run.json").exists():
        stored = Run.open(directory).model_config.recipe.appearance
        pins: Any = {
            "revision": config.revision or stored.revision,
            "feature_count": stored.feature_count,
        }
        if stored.feature_count and replace(config, **pins) == stored:
            return stored
    return AppearanceEncoder(config, device).resolve_config() if is_used else config


def _select_streams(
    shards: Shards,
    split: Split,
    options: TrainOptions,
    recipe_name: str,
    pretrained: PretrainedWeights | None,
) -> list[str]:
    train_ids = set(split.train_ids)
    modalities = {m for m in shards.modalities if not train_ids.isdisjoint(shards.ids_with(m))}
    defaults = ["joint", "rgb"] if recipe_name == "dual-stream" else ["joint", "bone", "jfp"]
    if recipe_name == "default":
        defaults.append(APPEARANCE)
    if pretrained:
        defaults = list(pretrained.weights) if pretrained.model_config else ["joint"]
    if recipe_name != "dual-stream":
        defaults = [name for name in defaults if STREAM_MODALITIES[name] in modalities]
    defaults += [APPEARANCE] * bool(options.encoder)
    streams = list(dict.fromkeys(map(parse_stream_name, options.streams or defaults)))
    for name in streams:
        if (modality := STREAM_MODALITIES[name]) not in modalities:
            raise JoloError(
                f"{shards.directory}: no training clip has {modality}. "
                f"Run `extract --modality {modality}`"
            )
    # Only the first rank fits the appearance head, so no other rank may wait for it.
    return sorted(streams, key=lambda name: name == APPEARANCE)


def _rescale_schedules(recipe: Recipe, epoch_count: int | None) -> Recipe:
    """Rescale both schedules, including their learning rate steps, to `epoch_count` epochs."""
    if epoch_count is None:
        return recipe
    schedules = {}
    for key in ("schedule", "video_schedule"):
        schedule = getattr(recipe, key)
        scale = epoch_count / max(schedule.epochs, 1)
        steps = schedule.steps and tuple(max(round(step * scale), 1) for step in schedule.steps)
        schedules[key] = replace(schedule, epochs=epoch_count, steps=steps)
    return replace(recipe, **schedules)
