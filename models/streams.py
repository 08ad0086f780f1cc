"""Streams: the modality, input preparation and network of each."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from models.appearance.video_network import VideoNetwork
from models.backbones.registry import build_backbone
from models.recipes import OptimizationConfig, Recipe
from models.stream_names import APPEARANCE, STREAM_MODALITIES
from models.transforms.images import PatchSampler, crop_video_frames, sample_video_frames
from models.transforms.packing import PackedClips, PaddedClips, create_padded_clips, pack_clips
from models.transforms.patch_transform import PatchTransform
from models.transforms.sampling import OptionalGenerator, get_view_count
from models.transforms.skeletons import SkeletonSampler, normalize_skeletons
from pipeline.config import SKELETON, FeatureConfig
from pipeline.poses.layouts import Layout


@dataclass(frozen=True)
class ModelConfig:
    """The configuration that determines a run's inputs and networks."""

    settings: FeatureConfig
    classes: tuple[str, ...]
    backbone: str
    recipe: Recipe
    persons: int


class StreamNetwork(nn.Module):
    """Converts inputs on the device, so that they are transferred in their compact stored dtype.

    In evaluation mode, the frame axis concatenates `view_count` views, whose logits are averaged.
    """

    def __init__(self, convert: PatchTransform | None, body: nn.Module, view_count: int) -> None:
        super().__init__()
        self.convert, self.body, self._view_count = convert, body, view_count

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        if self.convert is not None:
            x = self.convert(x, is_static=self.training and bool(self.body.person_capacity))
        if self.training or self._view_count == 1:
            return self.body(x)
        views = x.unflatten(2, (self._view_count, -1)).transpose(1, 2).flatten(0, 1)
        return self.body(views).unflatten(0, (-1, self._view_count)).mean(dim=1)


@dataclass(frozen=True)
class Stream:
    name: str
    model_config: ModelConfig

    @property
    def modality(self) -> str:
        return STREAM_MODALITIES[self.name]

    @property
    def schedule(self) -> OptimizationConfig:
        recipe = self.model_config.recipe
        return recipe.video_schedule if self.name == "rgb" else recipe.schedule

    def normalize_clips(self, frames: Tensor, lengths: Tensor, sizes: Tensor) -> PaddedClips:
        """`frames` is (clips, frames, persons, ...) as stored, padded with `padding_value`."""
        if self.modality != SKELETON:
            return create_padded_clips(frames, lengths)
        config = self.model_config
        return normalize_skeletons(frames, lengths, sizes, config.settings, config.recipe.skeleton)

    @property
    def padding_value(self) -> float:
        return math.nan if self.modality == SKELETON else 0

    def pack_clips(
        self,
        read_clip: Callable[[int], np.ndarray],
        frame_counts: np.ndarray,
        frame_sizes: np.ndarray,
        device: torch.device,
    ) -> PackedClips:
        """Read and normalize clips by index. Streams of one modality can share the result."""
        person_count = self.model_config.persons

        def load_chunk(indices: np.ndarray) -> PaddedClips:
            clips, lengths = [read_clip(index) for index in indices], frame_counts[indices]
            shape = (len(clips), lengths.max(), person_count, *clips[0].shape[2:])
            frames = np.zeros(shape, clips[0].dtype)
            if self.padding_value:
                frames.fill(self.padding_value)
            for padded, clip in zip(frames, clips, strict=True):
                padded[: len(clip), : clip.shape[1]] = clip[:, :person_count]
            arrays = (frames, lengths, frame_sizes[indices].astype(np.float32))
            return self.normalize_clips(*(torch.from_numpy(array).to(device) for array in arrays))

        return pack_clips(load_chunk, frame_counts, self.frame_byte_count, device)

    @property
    def frame_byte_count(self) -> int:
        """The size of one frame of packed clips, at most."""
        channel_bytes = 4 * 4 if self.modality == SKELETON else 2 * self.input_shape[-1]
        return self.model_config.persons * len(self._layout.joints) * channel_bytes

    def build_sampler(self) -> nn.Module:
        """Return the module that maps packed clips and an optional generator to network inputs."""
        settings, recipe = self.model_config.settings, self.model_config.recipe
        if self.modality != SKELETON:
            return PatchSampler(self.modality, self._layout, recipe.patches)
        bones, motion = "bone" in self.name, "motion" in self.name
        return SkeletonSampler(settings, recipe.skeleton, bones=bones, motion=motion)

    @cached_property
    def sampler(self) -> nn.Module:
        """The sampler for clips on the CPU."""
        return self.build_sampler()

    def prepare_input(
        self, clip: np.ndarray, frame_size: tuple[int, int], generator: OptionalGenerator = None
    ) -> np.ndarray:
        """Convert one stored clip to the network input. With `generator`, augment it."""
        if self.name == "rgb":
            config = self.model_config.recipe.video
            frames = sample_video_frames([clip], config, generator)
            return crop_video_frames(frames, config, generator)[0].numpy()
        lengths, sizes = np.array([len(clip)]), np.array([frame_size])
        clips = self.pack_clips(lambda _: clip, lengths, sizes, torch.device("cpu"))
        return self.sampler(clips, generator)[0].contiguous().numpy()

    @property
    def _layout(self) -> Layout:
        layout = self.model_config.settings.layout
        return layout if self.modality == SKELETON else layout.anchor_layout

    @property
    def view_count(self) -> int:
        recipe = self.model_config.recipe
        input_config = recipe.skeleton if self.modality == SKELETON else recipe.patches
        return 1 if self.name == "rgb" else get_view_count(input_config)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one clip's network input at inference."""
        config, recipe = self.model_config, self.model_config.recipe
        if self.name == APPEARANCE:
            assert recipe.appearance.feature_count
            return (recipe.appearance.feature_count,)
        if self.name == "rgb":
            size = recipe.video.size or config.settings.crop_size
            return recipe.video.frames, size, size, 3
        frame_count, in_channels = recipe.skeleton.frames, 3
        if self.modality != SKELETON:
            frame_count = recipe.patches.frames
            in_channels = PatchTransform(self.modality, recipe.patches).in_channels
        assert frame_count is not None
        return config.persons, self.view_count * frame_count, len(self._layout.joints), in_channels

    def build_network(self, load_pretrained_encoder: bool = False) -> StreamNetwork:
        config, recipe = self.model_config, self.model_config.recipe
        if self.name == APPEARANCE:  # its input is the embedding from `AppearanceEncoder`
            head = nn.Linear(self.input_shape[0], len(config.classes))
            return StreamNetwork(None, head, view_count=1)
        transform = None
        body: nn.Module
        if self.name == "rgb":
            load_pretrained_encoder = load_pretrained_encoder and recipe.video.pretrained
            body = VideoNetwork(
                recipe.video, len(config.classes), pretrained=load_pretrained_encoder
            )
        else:
            if self.modality != SKELETON:
                transform = PatchTransform(
                    self.modality, recipe.patches, config.settings.keep_mean_flow
                )
            body = build_backbone(
                config.backbone,
                layout=self._layout,
                in_channels=transform.out_channels if transform else 3,
                classes=len(config.classes),
                persons=config.persons,
                count_absent=recipe.count_absent,
                dropout=recipe.dropout,
                blocks=recipe.blocks,
                norm_per_person=recipe.norm_per_person,
            )
            if recipe.initialisation == "quick":
                is_2d = self.modality == SKELETON and config.settings.dimensions == 2
                body.init_weights(has_pose_scores=is_2d)
        network = StreamNetwork(transform, body, self.view_count)
        return network.to(memory_format=torch.channels_last)
