"""A run as one module from a clip's features to fused probabilities, for export."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models.appearance.encoder import AppearanceEncoder
from models.run import Run
from models.stream_names import APPEARANCE
from models.streams import Stream
from models.transforms.packing import PackedClips, pack_single_clip
from pipeline.config import MODALITIES, SCENE_FRAME_COUNT, SCENE_FRAME_SIZE, SKELETON
from pipeline.flow.config import POOLED_PATCH_SIZE
from pipeline.poses.sequence import MIN_SCORE

KEYPOINTS, FRAME_SIZE = "keypoints", "frame_size"
_FRAMES_SHAPE = (2 * SCENE_FRAME_COUNT, SCENE_FRAME_SIZE, SCENE_FRAME_SIZE, 3)


def get_input_name(stream: Stream) -> str:
    return KEYPOINTS if stream.modality == SKELETON else stream.modality


class FusedGraph(nn.Module):
    """Maps a clip's arrays, in the order of `create_example`, to (classes,) probabilities."""

    gains: Tensor

    def __init__(self, run: Run, stream_names: Sequence[str]) -> None:
        super().__init__()
        self._config, fusion = run.model_config, run.load_fusion()
        gains = fusion.compute_gains({name: np.ones(1, bool) for name in stream_names})
        self.register_buffer("gains", torch.from_numpy(gains[:, 0]).float())
        self._averages_probabilities = fusion.temperatures is None
        self._encoder = AppearanceEncoder(
            self._config.recipe.appearance, torch.device("cpu"), int8=False
        )
        if APPEARANCE in stream_names:
            self._encoder.load_network()
        self.streams = [run.get_stream(name) for name in stream_names]
        self.networks = nn.ModuleDict({name: run.load_network(name) for name in stream_names})
        self.samplers = nn.ModuleDict(
            {s.name: s.build_sampler() for s in self.streams if s.name not in ("rgb", APPEARANCE)}
        )
        # The inputs whose first axes are any number of frames and of persons.
        self.clip_inputs = {get_input_name(s) for s in self.streams if s.name in self.samplers}
        self._input_names = list(self.create_example(1, 1))
        self.eval()

    def create_example(self, frame_count: int, person_count: int) -> dict[str, Tensor]:
        """Return random inputs, with some missing joints."""
        settings, generator = self._config.settings, torch.Generator().manual_seed(frame_count)
        inputs = {}
        shape: tuple[int, ...]
        for stream in self.streams:
            name = get_input_name(stream)
            if name == KEYPOINTS:
                shape = (frame_count, person_count, len(settings.layout.joints), 3)
                inputs[name] = 0.1 + torch.rand(shape, generator=generator)
                inputs[name][1::4, :, -1] = math.nan
                if (
                    settings.dimensions == 2
                    and self._config.recipe.skeleton.normalisation != "body"
                ):
                    inputs[FRAME_SIZE] = torch.tensor([2.0, 1.5])
            elif name in ("rgb", "frames"):
                shape = stream.input_shape if name == "rgb" else _FRAMES_SHAPE
                inputs[name] = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
            else:
                cells = (POOLED_PATCH_SIZE, POOLED_PATCH_SIZE, MODALITIES[name].patch_channel_count)
                shape = (frame_count, person_count, stream.input_shape[2], *cells)
                inputs[name] = torch.rand(shape, generator=generator)
        return inputs

    def forward(self, arrays: list[Tensor]) -> Tensor:
        inputs = dict(zip(self._input_names, arrays, strict=True))
        clips: dict[str, PackedClips] = {}
        logits = {}
        for stream in self.streams:
            values = inputs[name := get_input_name(stream)]
            if stream.name == APPEARANCE:
                batch = self._encoder.embed_clip_tensors(values[None])
            elif stream.name == "rgb":  # PIL's resizing has no ONNX equivalent
                batch = values[None]
            else:
                if name not in clips:
                    sizes = inputs.get(FRAME_SIZE, torch.zeros(2))[None]
                    frames = self._mark_missing_joints(values) if name == KEYPOINTS else values
                    frames = self._pad_persons(frames, stream.padding_value)[None]
                    lengths = torch.full((1,), frames.shape[1])
                    clips[name] = pack_single_clip(stream.normalize_clips(frames, lengths, sizes))
                batch = self.samplers[stream.name](clips[name])
            logits[stream.name] = self.networks[stream.name](batch)
        terms = torch.stack(list(logits.values()), dim=2)[0]  # (classes, streams)
        if self._averages_probabilities:
            return terms.softmax(dim=0) @ self.gains
        return (terms @ self.gains).softmax(dim=0)

    def _mark_missing_joints(self, keypoints: Tensor) -> Tensor:
        is_missing = keypoints.isnan().any(dim=3, keepdim=True)
        if self._config.settings.dimensions == 2:
            is_missing = is_missing | (keypoints[..., 2:] < MIN_SCORE)
        is_origin = (keypoints[..., : self._config.settings.dimensions] == 0).all(3, keepdim=True)
        return keypoints.masked_fill(is_missing | is_origin, math.nan)

    def _pad_persons(self, frames: Tensor, value: float) -> Tensor:
        person_count = self._config.persons
        padded = functional.pad(frames, (0, 0) * (frames.ndim - 2) + (0, person_count), value=value)
        return padded[:, :person_count]
