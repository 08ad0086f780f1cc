"""The most confident misclassifications: the worst errors, and the likely wrong labels."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from models.scoring.scores import Scores
from pipeline.config import SCENE_FRAME_COUNT
from pipeline.shards.reader import Shards
from pipeline.visualization.drawing import Canvas

_PANEL_COUNT, _PANEL_HEIGHT = 4, 120
# A label is suspect if the calibrated scores are this sure of another class.
_MIN_SUSPECT_SCORE = 0.9


@dataclass(frozen=True)
class Mistake:
    clip: str
    label: str
    prediction: str
    score: float  # of the prediction
    label_score: float

    @property
    def is_label_suspect(self) -> bool:
        return self.score >= _MIN_SUSPECT_SCORE


def list_mistakes(scores: Scores, classes: Sequence[str]) -> list[Mistake]:
    """Sorted by the ascending probability of the label."""
    mistakes = [
        Mistake(clip_id, classes[label], classes[row.argmax()], float(row.max()), float(row[label]))
        for clip_id, label, row in zip(scores.ids, scores.labels, scores.probabilities, strict=True)
        if row.argmax() != label
    ]
    return sorted(mistakes, key=lambda mistake: mistake.label_score)


def encode_data_uri(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def render_thumbnail(shards: Shards, clip_id: str, has_frames: bool) -> str:
    """Draw the skeleton on four of the clip's frames, or on gray if the shards have none."""
    has_skeleton = shards.get_failure_reason(clip_id) is None
    size = np.array(shards.entry(clip_id).frame_size if has_skeleton else (4, 3))
    points = shards.read(clip_id)[..., :2] if has_skeleton else np.empty((1, 0, 0, 2))
    if not size.all():  # 3D poses, whose y is up, or 2D poses without a video
        points = points * (1, -1 if shards.settings.dimensions == 3 else 1)
        low, high = np.nanmin(points, axis=(0, 1, 2)), np.nanmax(points, axis=(0, 1, 2))
        size, has_frames = np.ones(2), False
        points = (points - (low + high) / 2) / (1.1 * (high - low).max() + 1e-9) + 0.5
    scale = _PANEL_HEIGHT / size[1]
    panel_size = (max(round(size[0] * scale), 1), _PANEL_HEIGHT)
    frames = (
        shards.read(clip_id, "frames")
        if has_frames
        else np.full((SCENE_FRAME_COUNT, 1, 1, 3), 60, np.uint8)
    )
    panels = []
    for index in np.linspace(0, SCENE_FRAME_COUNT - 1, _PANEL_COUNT).round().astype(int):
        canvas = Canvas(np.asarray(Image.fromarray(frames[index]).resize(panel_size)))
        for person, pose in enumerate(points[int((index + 0.5) * len(points) / SCENE_FRAME_COUNT)]):
            canvas.draw_skeleton(pose * scale, shards.settings.layout, person)
        panels.append(np.asarray(canvas.image))
    return encode_data_uri(np.hstack(panels))
