"""The result of feature extraction. It imports none of the decoders or solvers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.errors import JoloError


@dataclass
class Features:
    """Each requested modality is in `arrays`, in the shard storage format, or in `errors`."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    errors: dict[str, JoloError] = field(default_factory=dict)
    frame_size: tuple[int, int] = (0, 0)  # of the frame that the skeleton's 2D joints refer to

    def fail(self, modalities: Sequence[str], error: JoloError) -> None:
        for modality in modalities:
            self.arrays.pop(modality, None)
            self.errors[modality] = error
