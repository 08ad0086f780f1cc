"""A top-down estimator for GPUs: DETR detects the persons, and ViTPose locates their joints."""

import os
from collections.abc import Sequence
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from models.devices import resolve_torch_device
from models.hub import fetch_model, load_transformers_model, report_loading_errors
from pipeline.poses.estimators import MAX_ESTIMATED_PERSONS, FrameEstimator
from pipeline.poses.layouts import LAYOUTS
from pipeline.poses.sequence import PoseSequence, create_pose_sequence

if TYPE_CHECKING:
    from pipeline.video.frame import Frame, VideoDecoder

# Environment variable -> default hub name. Both models were trained on COCO only.
_MODELS = {
    "JOLO_PERSON_DETECTOR": "facebook/detr-resnet-50",
    "JOLO_VITPOSE_MODEL": "usyd-community/vitpose-base-simple",
}
_MIN_PERSON_SCORE = 0.7
_DETECTOR_SIZE = {"shortest_edge": 480, "longest_edge": 854}
_FRAMES_PER_BATCH = 8


class VitPoseEstimator:
    layout = LAYOUTS["coco17"]

    @cached_property
    def _files(self) -> list[Any]:
        return [fetch_model(os.environ.get(key, name)) for key, name in _MODELS.items()]

    @cached_property
    def identity(self) -> str:
        return "-".join(["vitpose-1", *(files.revision[:12] for files in self._files)])

    @cached_property
    def _stages(self) -> list[tuple[Any, Any]]:
        """The processor and the network of the detector, and of ViTPose."""
        device = resolve_torch_device("auto")
        if device.type == "cuda":  # spreads the workers over the GPUs
            device = torch.device("cuda", os.getpid() % torch.cuda.device_count())
        torch.set_num_threads(1)  # the workers already occupy every core
        with report_loading_errors("vitpose"):
            import transformers

            class_names = "AutoModelForObjectDetection", "VitPoseForPoseEstimation"
            return [
                (
                    transformers.AutoImageProcessor.from_pretrained(files.directory),
                    load_transformers_model(name, files.directory).to(device),
                )
                for name, files in zip(class_names, self._files, strict=True)
            ]

    def estimate_poses(self, video: "VideoDecoder") -> PoseSequence:
        batches = batched(video.read_frames(), _FRAMES_PER_BATCH)
        frame_poses = [poses for frames in batches for poses in self._estimate_batch(frames)]
        return create_pose_sequence(video.path, self.layout, frame_poses, video.size)

    def start_session(self, size: tuple[int, int], max_person_count: int) -> FrameEstimator:
        return lambda frame, _: self._estimate_batch([frame])[0][:max_person_count]

    @torch.inference_mode()
    def _estimate_batch(self, frames: Sequence["Frame"]) -> list[list[np.ndarray]]:
        images = [np.ascontiguousarray(frame.to_rgb_array()) for frame in frames]
        return self._locate_joints(images, self._detect_persons(images))

    def _detect_persons(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each image's (persons, 4) boxes as left, top, width and height."""
        processor, network = self._stages[0]
        inputs = processor(images=images, size=_DETECTOR_SIZE, return_tensors="pt")
        sizes = [image.shape[:2] for image in images]
        outputs = network(**inputs.to(network.device))
        person_label = network.config.label2id["person"]
        image_boxes = []
        for result in processor.post_process_object_detection(outputs, _MIN_PERSON_SCORE, sizes):
            order = result["scores"].argsort(descending=True)
            order = order[result["labels"][order] == person_label][:MAX_ESTIMATED_PERSONS]
            corners = result["boxes"][order].cpu().numpy()
            image_boxes.append(np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]))
        return image_boxes

    def _locate_joints(
        self, images: Sequence[np.ndarray], image_boxes: Sequence[np.ndarray]
    ) -> list[list[np.ndarray]]:
        """Return each image's (joints, xy and score) poses."""
        processor, network = self._stages[1]
        frame_poses: list[list[np.ndarray]] = [[] for _ in images]
        if indices := [index for index, boxes in enumerate(image_boxes) if len(boxes)]:
            boxes = [image_boxes[index].tolist() for index in indices]
            inputs = processor([images[i] for i in indices], boxes=boxes, return_tensors="pt")
            results = processor.post_process_pose_estimation(
                network(**inputs.to(network.device)), boxes
            )
            for index, persons in zip(indices, results, strict=True):
                frame_poses[index] = [
                    np.column_stack([p["keypoints"], p["scores"]]) for p in persons
                ]
        return frame_poses
