"""The two networks of a MediaPipe pose landmarker bundle (BlazePose), run on LiteRT.

MediaPipe's own runtime is not used, because it sends usage metrics and has no option to stop that.
"""

import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from pipeline.errors import JoloError
from pipeline.utils.files import capture_stderr

JOINT_COUNT = 33  # followed by the two points that define the next frame's region
_DETECTOR_SIZE, _LANDMARK_SIZE = 224, 256
_REGION_MARGIN = 1.25
_ANCHOR_GRIDS = ((28, 2), (14, 2), (7, 6))  # (cells per side, anchors per cell)
_LANDMARK_OUTPUTS = (0, 1, 3)  # landmarks, presence and heatmaps
_REFINEMENT_RADIUS = 3  # heatmap cells


class Region(NamedTuple):
    """A rotated square in the frame. Points and vectors are complex numbers, x + iy, in pixels."""

    center: complex
    up: complex  # from the center to the middle of the top edge

    @classmethod
    def from_alignment_points(cls, hip_center: complex, top: complex) -> "Region":
        return cls(hip_center, _REGION_MARGIN * (top - hip_center))

    def to_frame(self, points: Any) -> Any:
        """Map points in the unit square of the crop to the frame."""
        return self.center + 2j * self.up * (points - (0.5 + 0.5j))

    def crop(self, image: np.ndarray, size: int) -> np.ndarray:
        """Return (size, size, rgb) float32 in [0, 1], black outside the frame."""
        step, origin = 2j * self.up / size, self.to_frame((0.5 + 0.5j) / size)
        matrix = np.array(
            [[step.real, -step.imag, origin.real], [step.imag, step.real, origin.imag]]
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, matrix, (size, size), flags=flags) * np.float32(1 / 255)


class Landmarks(NamedTuple):
    points: np.ndarray  # (joints,) complex
    visibility: np.ndarray  # (joints,)
    presence: float  # the probability that the region contains a person
    region: Region  # fitted to these landmarks


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def _prune_outputs(content: bytes, output_indices: tuple[int, ...]) -> bytes:
    """Delete the operators that only other outputs need. Segmentation is a third of the work."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    graph = model.subgraphs[0]
    graph.outputs = [graph.outputs[index] for index in output_indices]
    required_tensors, operators = set(graph.outputs), []
    for operator in reversed(graph.operators):
        if required_tensors.intersection(operator.outputs):
            required_tensors.update(operator.inputs)
            operators.append(operator)
    graph.operators, model.signatureDefs = operators[::-1], None
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class _Network:
    def __init__(self, content: bytes, thread_count: int) -> None:
        self._interpreter = Interpreter(model_content=content, num_threads=thread_count)
        with capture_stderr():  # LiteRT logs its choice of delegate
            self._interpreter.allocate_tensors()
        self._input_index = self._interpreter.get_input_details()[0]["index"]
        self._output_indices = [entry["index"] for entry in self._interpreter.get_output_details()]

    def __call__(self, image: np.ndarray) -> list[np.ndarray]:
        self._interpreter.set_tensor(self._input_index, image[None])
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index)[0] for index in self._output_indices]


class BlazePose:
    def __init__(self, bundle_path: Path, thread_count: int = 1) -> None:
        try:
            with zipfile.ZipFile(bundle_path) as bundle:
                self._detector = _Network(bundle.read("pose_detector.tflite"), thread_count)
                content = bundle.read("pose_landmarks_detector.tflite")
            self._landmarker = _Network(_prune_outputs(content, _LANDMARK_OUTPUTS), thread_count)
        except Exception as error:  # a malformed archive or flatbuffer can raise any exception
            raise JoloError(f"{bundle_path}: not a pose landmarker bundle ({error})") from error
        cv2.setNumThreads(0)  # the workers already occupy every core
        anchors = []
        for cell_count, anchor_count in _ANCHOR_GRIDS:
            centers = (np.arange(cell_count) + 0.5) / cell_count
            anchors.append((centers + 1j * centers[:, None]).ravel().repeat(anchor_count))
        self._anchors = np.concatenate(anchors)

    @staticmethod
    def mask_image(image: np.ndarray, points: np.ndarray, margin: float) -> np.ndarray:
        """Blacken all but the box of complex `points`, extended by `margin` of its longer side."""
        coordinates = np.array([points.real, points.imag])
        padding = margin * np.ptp(coordinates, axis=1).max()
        box = coordinates.min(axis=1) - padding, coordinates.max(axis=1) + padding
        (left, top), (right, bottom) = np.maximum(box, 0).astype(int)
        masked_image = np.zeros_like(image)
        masked_image[top:bottom, left:right] = image[top:bottom, left:right]
        return masked_image

    def detect_persons(self, image: np.ndarray, tile: Region, min_score: float) -> list[Region]:
        """Return the region of each person in `tile`, by descending score."""
        boxes, logits = self._detector(2 * tile.crop(image, _DETECTOR_SIZE) - 1)
        scores = _sigmoid(logits[:, 0])
        indices = np.flatnonzero(scores > min_score)
        indices = indices[np.argsort(-scores[indices])]
        # Columns: the face's center and size, the hip center, the top, and two unused points.
        offsets = boxes[indices].view(np.complex64) / _DETECTOR_SIZE
        points, scores = offsets + self._anchors[indices, None], scores[indices]
        regions, remaining = [], np.ones(len(indices), bool)
        while remaining.any():
            best = remaining.argmax()
            distances = np.abs(points[:, 0] - points[best, 0])
            cluster = remaining & (distances <= abs(offsets[best, 1]) / 2)
            mean = np.average(points[cluster], axis=0, weights=scores[cluster])
            regions.append(Region.from_alignment_points(*tile.to_frame(mean[2:4])))
            remaining &= ~cluster
        return regions

    def locate_joints(self, image: np.ndarray, region: Region) -> Landmarks:
        values, presence, heatmaps = self._landmarker(region.crop(image, _LANDMARK_SIZE))
        x, y, _, visibility_logits, _ = values.reshape(-1, 5).T
        points = region.to_frame(_refine_points((x + 1j * y) / _LANDMARK_SIZE, heatmaps))
        return Landmarks(
            points[:JOINT_COUNT],
            _sigmoid(visibility_logits[:JOINT_COUNT]),
            float(presence[0]),
            Region.from_alignment_points(*points[JOINT_COUNT : JOINT_COUNT + 2]),
        )


def _refine_points(points: np.ndarray, heatmaps: np.ndarray) -> np.ndarray:
    """Move each point to the centroid of its heatmap's neighborhood, if that has a clear peak."""
    size, offsets = len(heatmaps), np.arange(-_REFINEMENT_RADIUS, _REFINEMENT_RADIUS + 1)
    columns = np.floor(points.real * size).astype(int)[:, None, None] + offsets
    rows = np.floor(points.imag * size).astype(int)[:, None, None] + offsets[:, None]
    is_inside = (columns >= 0) & (columns < size) & (rows >= 0) & (rows < size)
    joints = np.arange(len(points))[:, None, None]
    weights = _sigmoid(heatmaps[rows % size, columns % size, joints]) * is_inside
    centroids = (weights * (columns + 1j * rows)).sum(axis=(1, 2))
    centroids /= size * weights.sum(axis=(1, 2)) + 1e-9
    return np.where(weights.max(axis=(1, 2)) >= 0.5, centroids, points)
