"""Checks that prevent overwriting a run with a different configuration or different clips."""

import hashlib
import json
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, count
from pathlib import Path
from typing import Any

from models.data.splits import Split
from models.run import Run
from models.stream_names import APPEARANCE, STREAM_MODALITIES
from pipeline.config import PATCH_MODALITIES
from pipeline.errors import JoloError
from pipeline.shards.overlap import collect_spans
from pipeline.shards.reader import Shards
from pipeline.utils.files import acquire_file_lock, write_atomically

_HISTORY_NAME = "history"


def compute_digest(items: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(list(items)).encode()).hexdigest()[:16]


def initialize_run_directory(
    run: Run, shards: Shards, split: Split, streams: Sequence[str], source_run: Run | None
) -> None:
    """Write the run's metadata; raise JoloError if the directory contains a conflicting run."""
    directory = run.directory
    get_digest = cache(lambda modality: _compute_features_digest(shards, modality, split))
    clip_ids = [*split.train_ids, *split.validation_ids]
    seen_spans = collect_spans(shards, clip_ids)
    seen_spans |= source_run.load_seen_spans(shards) if source_run else set()
    directory.mkdir(parents=True, exist_ok=True)
    with acquire_file_lock(directory / ".lock"):
        if (directory / "run.json").exists():
            stored = Run.open(directory)
            has_weights = stored.streams or any(directory.glob("streams/*/checkpoint.ckpt"))
            conflicts = _list_conflicts(stored, run, get_digest)
            if conflicts and not has_weights and not _has_active_job(stored):
                shutil.rmtree(directory / "streams", ignore_errors=True)
            elif _has_new_clips(stored, run, conflicts) and not _has_active_job(stored):
                print(
                    f"The clips have changed. The earlier run is now {_move_to_history(stored)}",
                    file=sys.stderr,
                )
            elif conflicts:
                raise JoloError(
                    f"{directory}: contains a run with {'; '.join(conflicts[:4])}. "
                    "Use the same options or a different --out"
                )
        elif any(path.name != _HISTORY_NAME for path in directory.glob("[!.]*")):
            raise JoloError(f"{directory}: not empty and not a run. Use a different --out")
        run.save(clip_ids, seen_spans)
        for name in streams:
            write_atomically(
                run.get_stream_directory(name) / "features.txt", get_digest(STREAM_MODALITIES[name])
            )


def _has_new_clips(stored: Run, requested: Run, conflicts: list[str]) -> bool:
    """Whether `requested` repeats `stored` on a later state of the same shards."""
    keys = ("data", "split", "seed", "init")
    is_repeat = all(getattr(stored, key) == getattr(requested, key) for key in keys)
    return is_repeat and any(conflict.startswith("different ") for conflict in conflicts)


def _move_to_history(run: Run) -> Path:
    history = run.directory / _HISTORY_NAME
    target = next(path for number in count(1) if not (path := history / str(number)).exists())
    target.mkdir(parents=True)
    # run.json moves last, so an interrupted move leaves a directory that is still a run.
    for path in sorted(run.directory.glob("[!.]*"), key=lambda path: path.name == "run.json"):
        if path != history:
            path.rename(target / path.name)
    return target


def _compute_features_digest(shards: Shards, modality: str, split: Split) -> str:
    """Hash the clips' ids, shapes and sources, which are device-independent, unlike values."""
    available_ids = set(shards.ids_with(modality))
    shapes = [(i, shards.shape(i, modality)) for i in split.train_ids if i in available_ids]
    ids = (i for i in (*split.train_ids, *split.validation_ids) if i in available_ids)
    contents = filter(None, (shards.entry(i, modality).content for i in ids))  # 0 in format 1
    return compute_digest([*shapes, *contents])


def _list_conflicts(stored: Run, requested: Run, get_digest: Callable[[str], str]) -> list[str]:
    """List the differences that affect a stream that `stored` has started to train."""
    old, new = stored.model_config, requested.model_config
    recipe = new.recipe
    if not (stored.get_stream_directory("rgb") / "features.txt").exists():
        recipe = replace(recipe, video=old.recipe.video, video_schedule=old.recipe.video_schedule)
    if not (stored.get_stream_directory(APPEARANCE) / "features.txt").exists():
        recipe = replace(recipe, appearance=old.recipe.appearance)
    if not any(
        (stored.get_stream_directory(name) / "features.txt").exists() for name in PATCH_MODALITIES
    ):
        recipe = replace(recipe, patches=old.recipe.patches)
    model_config = replace(new, settings=old.settings, recipe=recipe)
    comparable = replace(requested, data=stored.data, model_config=model_config)
    conflicts = _list_differences(stored.to_json(), comparable.to_json())
    for name, modality in STREAM_MODALITIES.items():
        if (path := stored.get_stream_directory(name) / "features.txt").exists():
            conflicts += old.settings.list_differences(new.settings, modality)
            if path.read_bytes() != get_digest(modality).encode():
                conflicts.append(f"different {name} features")
    return list(dict.fromkeys(conflicts))


def _list_differences(old: Any, new: Any, key: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        nested = (_list_differences(old[k], new[k], f"{key}.{k}".strip(".")) for k in new)
        return list(chain.from_iterable(nested))
    if old == new:
        return []
    omit_values = key in ("clips", "classes", "init")
    return [f"different {key}" if omit_values else f"{key} {old}, not {new}"]


def _has_active_job(run: Run) -> bool:
    """Return whether a job has locked a stream. If not, a run without weights can be replaced."""
    try:
        for path in run.directory.glob("streams/*/.lock"):
            with acquire_file_lock(path, "in use"):
                pass
    except JoloError:
        return True
    return False
