"""The inference loop of validation, evaluation and prediction."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from models.scoring.fusion import Fusion, create_equal_fusion
from models.scoring.rejection import Rejection
from models.stream_names import APPEARANCE


@dataclass(frozen=True)
class Predictor:
    networks: Mapping[str, nn.Module]  # by stream, in evaluation mode and on `device`
    device: torch.device
    fusion: Fusion | None = None  # None: equal weights
    rejection: Rejection | None = None  # None: no clip is unknown

    @torch.no_grad()
    def _predict_streams(
        self, inputs: Mapping[str, Tensor]
    ) -> tuple[Fusion, dict[str, np.ndarray]]:
        probabilities = {
            name: self.networks[name](batch.to(self.device)).float().softmax(dim=1).cpu().numpy()
            for name, batch in inputs.items()
        }
        return self.fusion or create_equal_fusion(list(inputs)), probabilities

    def predict_probabilities(self, inputs: Mapping[str, Tensor]) -> np.ndarray:
        """Fuse the streams in `inputs`, each a batch, into (clips, classes) probabilities."""
        fusion, probabilities = self._predict_streams(inputs)
        return fusion.combine(probabilities)

    def predict_open_set(self, inputs: Mapping[str, Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """Return the fused probabilities, and a (clips,) mask of the unknown actions."""
        fusion, probabilities = self._predict_streams(inputs)
        fused = fusion.combine(probabilities)
        if not self.rejection:
            return fused, np.zeros(len(fused), bool)
        embeddings = inputs[APPEARANCE].cpu().numpy() if APPEARANCE in inputs else None
        return fused, self.rejection.compute_margins(fusion, probabilities, embeddings) < 0

    def predict_batches(
        self, stream_name: str, batches: Iterable[tuple[Tensor, object]], class_count: int
    ) -> np.ndarray:
        """Return one stream's (clips, classes) probabilities for batches of inputs and labels."""
        results = (self.predict_probabilities({stream_name: inputs}) for inputs, _ in batches)
        return np.concatenate([np.empty((0, class_count), np.float32), *results])
