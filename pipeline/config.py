"""The modalities, and the settings that determine a clip's features. Shards and runs store them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from pipeline.flow.config import FlowConfig
from pipeline.poses.estimators import DEFAULT_ESTIMATOR
from pipeline.poses.layouts import Layout

SKELETON = "skeleton"  # always extracted, and so not in MODALITIES
MAX_PERSONS = 2  # per clip
SCENE_FRAME_COUNT, SCENE_FRAME_SIZE = 8, 224  # per view of the `frames` modality


@dataclass(frozen=True)
class Modality:
    extractor: str  # a FeatureExtractor class in `pipeline.features`, imported on first use
    patch_channel_count: int = 0  # 0 unless it stores a patch per joint; otherwise it stores a JPEG
    patch_value_bytes: int = 0
    reads_depth: bool = False
    needs_person: bool = True


MODALITIES = {
    "jfp": Modality("flow_patches:FlowPatchExtractor", 2, 2),
    "jap": Modality("appearance_patches:AppearancePatchExtractor", 3, 1),
    "jdp": Modality("appearance_patches:DepthPatchExtractor", 1, 2, reads_depth=True),
    "rgb": Modality("person_crops:PersonCropExtractor"),
    "frames": Modality("scene_frames:SceneFrameExtractor", needs_person=False),
}
COLOR_MODALITIES = tuple(name for name, entry in MODALITIES.items() if not entry.reads_depth)
PATCH_MODALITIES = tuple(name for name, entry in MODALITIES.items() if entry.patch_channel_count)


def _define_field(default: Any, affected_modalities: Iterable[str]) -> Any:
    return field(default=default, metadata={"affects": set(affected_modalities)})


@dataclass(frozen=True)
class FeatureConfig:
    """A field affects every modality unless it lists some."""

    dataset: str
    layout: Layout  # of the skeletons
    dimensions: int  # of the skeletons: 2 or 3
    pose_size: tuple[int, int] | None = None  # the frame size that pose coordinates refer to
    fps: float = 30  # of image directories, and of poses that have no video
    poses_by_time: bool = False  # align poses to frames by timestamp, not by index
    skeleton_size: tuple[int, int] | None = None  # of stored 2D skeletons; None: the video's
    depth_as_grey: bool = False  # the dataset has no color video, so depth frames replace it
    estimator: str = DEFAULT_ESTIMATOR  # of poses, for videos that have no pose file
    anchor_poses: bool = _define_field(False, COLOR_MODALITIES)  # crops use separate pose files
    patch_size: float | None = _define_field(None, PATCH_MODALITIES)  # None: mean bone length
    patch_scale: float = _define_field(1, PATCH_MODALITIES)  # of the mean bone length
    patch_smoothing: float = _define_field(0, PATCH_MODALITIES)  # Gaussian sigma, in seconds
    patch_frame_height: int | None = _define_field(None, PATCH_MODALITIES)  # of `patch_size`
    flow: str = _define_field("fused", ["jfp"])
    keep_mean_flow: bool = _define_field(False, ["jfp"])
    solver: FlowConfig = _define_field(FlowConfig(), ["jfp"])
    crop_size: int = _define_field(224, ["rgb"])

    def reads_depth(self, modality: str) -> bool:
        return self.depth_as_grey or MODALITIES[modality].reads_depth

    def list_differences(self, other: "FeatureConfig", modality: str) -> list[str]:
        """The fields that would change `modality`'s values, each as `name value, not other`."""
        differences = []
        for setting in fields(self):
            values = getattr(self, setting.name), getattr(other, setting.name)
            if values[0] != values[1] and modality in setting.metadata.get("affects", {modality}):
                first, second = (getattr(value, "name", value) for value in values)
                differences.append(f"{setting.name.replace('_', ' ')} {first}, not {second}")
        return differences
