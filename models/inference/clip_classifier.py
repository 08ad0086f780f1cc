"""A run's networks, encoder and flow solver, and the path from features to probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from models.appearance.encoder import AppearanceEncoder
from models.archive import open_run_or_archive
from models.devices import resolve_torch_device
from models.scoring.predictor import Predictor
from models.stream_names import APPEARANCE, STREAM_MODALITIES, parse_stream_name
from pipeline.errors import JoloError, NoPersonError
from pipeline.features.types import Features
from pipeline.shards.format import decode_stored_array

if TYPE_CHECKING:
    from pipeline.flow.batch import FlowSolver


@dataclass(frozen=True)
class Prediction:
    label: str
    score: float


class ClipClassifier:
    def __init__(self, run: str | Path, streams: Sequence[str], device: str) -> None:
        torch_device = resolve_torch_device(device)
        with open_run_or_archive(Path(run)) as self._run:
            fusion, rejection = self._run.load_fusion(), self._run.load_rejection()
            self.streams = list(dict.fromkeys(map(parse_stream_name, streams or fusion.weights)))
            if untrained := set(self.streams) - fusion.weights.keys():
                raise JoloError(f"{run}: stream {min(untrained)} is not trained")
            networks = {
                name: self._run.load_network(name).to(torch_device) for name in self.streams
            }
        self.modalities = {STREAM_MODALITIES[name] for name in self.streams}
        config = self._run.model_config
        self.classes, self.settings = config.classes, config.settings
        self._predictor = Predictor(networks, torch_device, fusion, rejection)
        self.encoder = AppearanceEncoder(config.recipe.appearance, torch_device)

    @cached_property
    def solver(self) -> "FlowSolver":
        from pipeline.flow.devices import select_devices
        from pipeline.flow.solvers import build_solver  # Numba is slow to import

        flow = self.settings.flow
        on_gpu = self._predictor.device.type == "cuda" and select_devices("auto", flow).gpu_count
        return build_solver(flow, self.settings.solver, 0 if on_gpu else None)

    def warm_up(self) -> None:
        """Load the encoder's weights and the compiled solver, so that no window waits for them."""
        from pipeline.flow.config import PATCH_SIZE
        from pipeline.flow.solvers import batch_patch_pairs

        if APPEARANCE in self.streams:
            self.encoder.warm_up()
        if "jfp" in self.streams:
            patches = np.zeros((2, 2, PATCH_SIZE, PATCH_SIZE), np.uint8)
            self.solver.solve_pooled(batch_patch_pairs(*patches))

    def prepare_inputs(
        self, features: Features, embedding: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Return each stream's input. Without `embedding`, the `frames` modality is embedded."""
        if embedding is None and "frames" in features.arrays:
            clip = decode_stored_array("frames", features.arrays["frames"])
            embedding = self.encoder.embed_clips([clip])[0]
        for error in features.errors.values():
            if embedding is None or not isinstance(error, NoPersonError):
                raise error
        inputs = {}
        for name in self.streams:
            modality = STREAM_MODALITIES[name]
            if name == APPEARANCE and embedding is not None:
                inputs[name] = embedding
            elif modality in features.arrays:
                clip = decode_stored_array(modality, features.arrays[modality])
                inputs[name] = self._run.get_stream(name).prepare_input(clip, features.frame_size)
        return inputs

    def rank_classes(self, features: Features, top: int | None) -> list[Prediction]:
        """Return a clip's `top` classes, by descending probability."""
        probabilities, _ = self.classify_inputs(self.prepare_inputs(features))
        class_indices = np.argsort(-probabilities, kind="stable")[:top]
        return [Prediction(self.classes[i], float(probabilities[i])) for i in class_indices]

    def classify_inputs(self, inputs: dict[str, np.ndarray]) -> tuple[np.ndarray, bool]:
        """Return one clip's (classes,) probabilities, and whether its action is unknown."""
        batches = {name: torch.from_numpy(array)[None] for name, array in inputs.items()}
        probabilities, is_unknown = self._predictor.predict_open_set(batches)
        return probabilities[0], bool(is_unknown[0])
