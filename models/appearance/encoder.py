"""Frozen pretrained encoders, which embed the stored frames of a clip."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from models.appearance.quantization import supports_int8
from models.appearance.xclip import XClipVisionEncoder
from models.hub import ModelFiles, fetch_model, report_loading_errors
from models.recipes import AppearanceConfig
from pipeline.config import SCENE_FRAME_COUNT, SCENE_FRAME_SIZE
from pipeline.errors import JoloError

_VIEWS = ("frame", "person")  # in their stored order
_IMAGE_ENCODER_FRAMES = [1, 4, 7]


@dataclass(frozen=True)
class _Network:
    embed: Callable[[Tensor], Tensor]  # (clips, frames, rgb, height, width) to (clips, frames, ...)
    frame_indices: Sequence[int]  # the stored frames that it embeds for a whole clip
    feature_count: int
    mean: Sequence[float]
    deviation: Sequence[float]


def _load_xclip(directory: Path, device: torch.device, int8: bool) -> _Network:
    model = XClipVisionEncoder(directory, device, int8=int8)
    processing = json.loads((directory / "preprocessor_config.json").read_bytes())
    indices = [i * SCENE_FRAME_COUNT // model.frame_count for i in range(model.frame_count)]
    statistics = processing["image_mean"], processing["image_std"]
    return _Network(model, indices, model.feature_count, *statistics)


def _load_timm(directory: Path, device: torch.device) -> _Network:
    import timm

    config = json.loads((directory / "config.json").read_bytes())
    architecture, processing = config["architecture"], config["pretrained_cfg"]
    model = timm.create_model(
        architecture,
        pretrained=True,
        pretrained_cfg=processing | {"file": str(directory / "model.safetensors")},
        num_classes=0,
        **({"img_size": 224} if processing.get("fixed_input_size") else {}),
    )
    model = model.eval().to(device)

    def embed(clips: Tensor) -> Tensor:
        return model(clips.flatten(0, 1)).unflatten(0, clips.shape[:2])

    statistics = processing["mean"], processing["std"]
    return _Network(embed, _IMAGE_ENCODER_FRAMES, model.head_hidden_size, *statistics)


@lru_cache(maxsize=1)
def _load_network(name: str, files: ModelFiles, device: torch.device, int8: bool) -> _Network:
    with report_loading_errors(name):
        config = json.loads((files.directory / "config.json").read_bytes())
        if "pretrained_cfg" in config:
            return _load_timm(files.directory, device)
        if str(config.get("model_type")).startswith("xclip"):
            return _load_xclip(files.directory, device, int8)
    raise JoloError(
        f"{name}: model type is {config.get('model_type')!r}; expected X-CLIP or a timm model, "
        "such as timm/vit_small_patch14_dinov2.lvd142m"
    )


class AppearanceEncoder:
    """Downloads and loads its weights on first use."""

    def __init__(
        self, config: AppearanceConfig, device: torch.device, *, int8: bool = True
    ) -> None:
        """`int8` allows X-CLIP to compute in 8-bit integers, if `device` supports that."""
        self.config, self.device, self.int8 = config, device, int8 and supports_int8(device)

    @cached_property
    def files(self) -> ModelFiles:
        return fetch_model(self.config.encoder, self.config.revision)

    def load_network(self) -> _Network:
        return _load_network(self.config.encoder, self.files, self.device, self.int8)

    def resolve_config(self) -> AppearanceConfig:
        """Pin the revision, and add the size of an embedding."""
        feature_count = self.load_network().feature_count * len(self.config.views)
        return replace(self.config, revision=self.files.revision, feature_count=feature_count)

    def embed_clips(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """Map clips of the `frames` modality to (clips, features), with the views concatenated."""
        return self.embed_clip_tensors(torch.from_numpy(np.stack(clips))).cpu().numpy()

    def embed_clip_tensors(self, clips: Tensor) -> Tensor:
        return self._embed_views(clips, self.load_network().frame_indices).mean(dim=2).flatten(1)

    def embed_frames(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """Map clips that all have one frame count, of any size, to (clips, frames, features)."""
        embeddings = self._embed_views(torch.from_numpy(np.stack(clips)), slice(None))
        return embeddings.transpose(1, 2).flatten(2).cpu().numpy()

    def warm_up(self) -> None:
        """Load and quantize the weights."""
        self.embed_frames(
            [np.zeros((len(_VIEWS), SCENE_FRAME_SIZE, SCENE_FRAME_SIZE, 3), np.uint8)]
        )

    @torch.no_grad()
    def _embed_views(self, clips: Tensor, frames: Sequence[int] | slice) -> Tensor:
        """Return (clips, views, frames, features)."""
        network, view_indices = self.load_network(), list(map(_VIEWS.index, self.config.views))
        pixels = clips.unflatten(1, (len(_VIEWS), -1))[:, view_indices]
        statistics = 255 * torch.tensor([network.mean, network.deviation], device=self.device)
        inputs = (pixels.flatten(0, 1).to(self.device) - statistics[0]) / statistics[1]
        return network.embed(inputs.movedim(-1, 2)[:, frames]).unflatten(0, (len(clips), -1))
