"""A run directory: model configuration, data provenance and weights. See docs/training.md."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from models.backbones.layers import fold_batch_norms
from models.recipes import Recipe, apply_overrides
from models.scoring.fusion import Fusion
from models.scoring.rejection import Rejection
from models.stream_names import APPEARANCE, STREAM_MODALITIES
from models.streams import ModelConfig, Stream, StreamNetwork
from pipeline.errors import JoloError
from pipeline.shards.overlap import Span, collect_spans, parse_id_span
from pipeline.shards.reader import Shards
from pipeline.utils.digests import hash_file
from pipeline.utils.files import write_atomically
from pipeline.utils.validation import parse_dataclass

FORMAT_VERSION = 2
_PROVENANCE_KEYS = ("split", "seed", "init", "clips")


@dataclass(frozen=True)
class Run:
    directory: Path
    model_config: ModelConfig
    data: Path  # the shard directory
    split: str
    seed: int
    init: str | None  # digest of the pretrained weights
    clips: str  # digest of the training and validation clip ids and labels

    @classmethod
    def open(cls, directory: str | Path) -> "Run":
        path = Path(directory) / "run.json"
        if not path.is_file():
            raise JoloError(f"{directory}: not a run: run.json is missing. Run `train` first")
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise JoloError(
                    f"{path}: format_version is {content['format_version']}, but this release "
                    f"supports at most {FORMAT_VERSION}. Upgrade JOLO"
                )
            content["recipe"] = apply_overrides(Recipe(), content["recipe"], path)
            model_config = parse_dataclass(ModelConfig, content)
            provenance = [content[key] for key in _PROVENANCE_KEYS]
            return cls(Path(directory), model_config, Path(content["data"]), *provenance)
        except (ValueError, KeyError, TypeError) as error:
            raise JoloError(f"{path}: corrupt ({error!r}). Restore it or train again") from error

    def to_json(self) -> dict[str, Any]:
        provenance = {key: getattr(self, key) for key in _PROVENANCE_KEYS}
        version = {"format_version": FORMAT_VERSION, "data": str(self.data)}
        return version | provenance | asdict(self.model_config)

    def save(self, clip_ids: list[str], seen_spans: Iterable[Span]) -> None:
        write_atomically(self.directory / "seen_recordings.json", json.dumps(sorted(seen_spans)))
        write_atomically(self.directory / "training_clips.json", json.dumps(clip_ids))
        write_atomically(self.directory / "run.json", json.dumps(self.to_json(), indent=1))

    def load_seen_spans(self, shards: Shards) -> set[Span]:
        """Return the content that this run, or one that it started from, trained or validated on.

        Format 1 has only clip ids, which its shards, or else `shards`, resolve to content.
        """
        if (path := self.directory / "seen_recordings.json").exists():
            return _read_json(path, set[Span])
        clip_ids = _read_json(self.directory / "training_clips.json", set[str])
        spans = set(map(parse_id_span, clip_ids))
        with suppress(JoloError):  # the run's shards may be gone
            shards = Shards(self.data)
        return spans | collect_spans(shards, clip_ids.intersection(shards.ids))

    def load_curves(self, name: str) -> list[dict[str, float]]:
        return _read_json(self.get_stream_directory(name) / "curves.json", list[dict[str, float]])

    def load_cross_validation(self) -> dict[str, Any] | None:
        """Return the metrics of `train --folds`, unless the streams have changed since."""
        path = self.directory / "folds" / "metrics.json"
        content = (
            _read_json(path, dict[str, Any], "Run `train --folds` again") if path.exists() else {}
        )
        return content if content.pop("weight_digests", None) == self.hash_weights() else None

    def get_stream_directory(self, name: str) -> Path:
        return self.directory / "streams" / name

    def get_weights_path(self, name: str) -> Path:
        return self.get_stream_directory(name) / "weights.safetensors"

    @property
    def streams(self) -> list[str]:
        """The names of the streams that have finished training."""
        return [name for name in STREAM_MODALITIES if self.get_weights_path(name).exists()]

    def require_streams(self) -> list[str]:
        if not self.streams:
            raise JoloError(f"{self.directory}: no stream has finished training. Run `train` again")
        return self.streams

    def get_stream(self, name: str) -> Stream:
        return Stream(name, self.model_config)

    def save_weights(self, name: str, state: Mapping[str, Tensor]) -> None:
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in state.items()}
        write_atomically(self.get_weights_path(name), safetensors.torch.save(tensors))

    def load_weights(self, name: str) -> dict[str, Tensor]:
        return _read_tensors(self.get_weights_path(name), safetensors.torch.load, "train")

    def load_network(self, name: str) -> StreamNetwork:
        """Return the stream's trained network, prepared for inference."""
        network = self.get_stream(name).build_network()
        try:
            network.load_state_dict(self.load_weights(name))
        except RuntimeError as error:
            raise JoloError(f"{self.get_weights_path(name)}: does not match run.json") from error
        fold_batch_norms(network)
        return network.requires_grad_(False)

    def hash_weights(self) -> dict[str, int]:
        return {name: hash_file(self.get_weights_path(name)) for name in self.require_streams()}

    def save_fusion(self, fusion: Fusion) -> None:
        content = asdict(fusion) | {"weight_digests": self.hash_weights()}
        write_atomically(self.directory / "fusion.json", json.dumps(content))

    def load_fusion(self) -> Fusion:
        path, remedy = self.directory / "fusion.json", "Run `evaluate` on the run"
        digests = self.hash_weights()
        content = _read_json(path, dict[str, Any], remedy) if path.exists() else {}
        if list(content) == list(digests):  # format 1
            return Fusion(content)
        if content.pop("weight_digests", None) != digests:
            raise JoloError(f"{path}: missing or out of date. {remedy}")
        return _read_json(path, Fusion, remedy)

    def save_rejection(self, rejection: Rejection) -> None:
        write_atomically(self.directory / "rejection.json", json.dumps(asdict(rejection)))

    def load_rejection(self) -> Rejection | None:
        """Return the thresholds that were fitted with `load_fusion`'s result, if there are any."""
        path = self.directory / "rejection.json"
        return _read_json(path, Rejection, "Run `evaluate` on the run") if path.exists() else None

    def save_prototypes(self, arrays: Mapping[str, np.ndarray]) -> None:
        write_atomically(self._prototypes_path, safetensors.numpy.save(dict(arrays)))

    def load_prototypes(self) -> dict[str, np.ndarray]:
        """Return the appearance stream's `prototypes` and `validation_similarities`, or neither."""
        path = self._prototypes_path
        return _read_tensors(path, safetensors.numpy.load, "evaluate") if path.exists() else {}

    @property
    def _prototypes_path(self) -> Path:
        return self.get_stream_directory(APPEARANCE) / "prototypes.safetensors"


def _read_tensors[T](path: Path, load: Callable[[bytes], T], command: str) -> T:
    try:
        return load(path.read_bytes())
    except SafetensorError as error:
        raise JoloError(f"{path}: corrupt ({error}). Delete it and run `{command}`") from error


def _read_json[T](
    path: Path, content_type: type[T], remedy: str = "Restore it, or train again"
) -> T:
    try:
        return parse_dataclass(content_type, json.loads(path.read_bytes()))
    except ValueError as error:
        raise JoloError(f"{path}: corrupt ({str(error).splitlines()[0]}). {remedy}") from error
