"""A small synthetic dataset for the demo: rendered videos with known poses.

Stepping is a rigid translation, so only the skeleton encodes it. Hand rotation moves no joint, so
only the image encodes it. The other two actions appear in both.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from pipeline.poses.formats import npz
from pipeline.poses.layouts import JOLO14
from pipeline.poses.sequence import PoseSequence
from pipeline.utils.files import format_csv, write_atomically
from pipeline.video.encoder import write_video

CLASSES = (
    "raise arm", "squat", "step left", "step right",
    "turn hand clockwise", "turn hand anticlockwise",
)  # fmt: skip
_FRAME_SIZE, _FRAME_COUNT, _FPS = (224, 192), 32, 30
_SUPERSAMPLING = 2  # anti-aliasing: frames are rendered at this scale, then downsampled
# The standing pose in forearm lengths, in jolo14 joint order.
_REST_POSE = np.array([
    (0, -2.7), (0, -2), (-0.7, -1.9), (-1.1, -1), (-1.8, -0.3), (0.7, -1.9), (1.1, -1), (1.8, -0.3),
    (-0.4, 0.1), (-0.5, 1.4), (-0.55, 2.7), (0.4, 0.1), (0.5, 1.4), (0.55, 2.7),
])  # fmt: skip
_WRIST_INDICES = (4, 7)


def write_dataset(root: Path, subject_count: int = 10, repetition_count: int = 3) -> None:
    """Write videos, poses and `clips.csv` deterministically. Existing clips are not rewritten."""
    rows = [("video", "poses", "label", "subject", "split")]
    for subject in range(subject_count):
        for class_index, label in enumerate(CLASSES):
            for repetition in range(repetition_count):
                name = f"{label.replace(' ', '-')}/s{subject}-{repetition}"
                if not (root / f"{name}.npz").exists():
                    rng = np.random.default_rng([subject, class_index, repetition])
                    _write_clip(root / name, label, rng)
                subset = "test" if subject >= 0.7 * subject_count else "train"
                rows.append((f"{name}.mp4", f"{name}.npz", label, f"s{subject}", subset))
    write_atomically(root / "clips.csv", format_csv(rows))


def _write_clip(stem: Path, label: str, rng: np.random.Generator) -> None:
    scale = rng.uniform(21, 26)
    progress = np.linspace(0, rng.uniform(0.7, 1), _FRAME_COUNT)
    joints = _animate_pose(label, _REST_POSE + rng.normal(0, 0.06, _REST_POSE.shape), progress)
    joints = joints * scale + np.array(_FRAME_SIZE) / 2 + rng.uniform(-8, 8, 2)
    direction = {"turn hand clockwise": 1, "turn hand anticlockwise": -1}.get(label, 0)
    angles = rng.uniform(0, 360) + 130 * direction * progress
    background, body_color = (tuple(rng.integers(low, low + 70, 3).tolist()) for low in (20, 130))
    images = (
        _render_frame(pose, angle, scale, background, body_color)
        for pose, angle in zip(joints, angles, strict=True)
    )
    write_video(stem.with_suffix(".mp4"), images, np.arange(_FRAME_COUNT) / _FPS)
    keypoints = joints + rng.normal(0, 0.4, joints.shape)  # simulates pose estimator noise
    poses = PoseSequence(JOLO14, keypoints[:, None].astype(np.float32))
    npz.write_npz_poses(stem.with_suffix(".npz"), poses)


def _animate_pose(label: str, rest_pose: np.ndarray, progress: np.ndarray) -> np.ndarray:
    """Return (frames, joints, xy) coordinates, one frame per element of `progress`."""
    joints = np.tile(rest_pose[:, 0] + 1j * rest_pose[:, 1], (len(progress), 1))
    progress = progress[:, None]
    if label == "raise arm":
        shoulder = joints[:, 2:3]
        joints[:, 3:5] = shoulder + (joints[:, 3:5] - shoulder) * np.exp(1.6j * progress)
    elif label == "squat":
        joints[:, [*range(9), 11]] += 1j * progress
        joints[:, [9, 12]] += np.array([-0.8 + 0.5j, 0.8 + 0.5j]) * progress
    elif label.startswith("step"):
        joints += (progress - 0.5) * (2 if label == "step right" else -2)
    return np.stack([joints.real, joints.imag], axis=-1)


def _render_frame(
    pose: np.ndarray,
    angle: float,
    scale: float,
    background: tuple[int, ...],
    body_color: tuple[int, ...],
) -> np.ndarray:
    width, height = _FRAME_SIZE
    image = Image.new("RGB", (width * _SUPERSAMPLING, height * _SUPERSAMPLING), background)
    draw, scale = ImageDraw.Draw(image), scale * _SUPERSAMPLING
    points = [(x, y) for x, y in ((pose + 0.5) * _SUPERSAMPLING - 0.5).tolist()]
    draw.polygon([points[joint] for joint in (2, 5, 11, 8)], body_color)
    for joint, parent in JOLO14.bones:
        draw.line([points[joint], points[parent]], body_color, round(0.36 * scale))
        draw.circle(points[joint], 0.18 * scale, body_color)
    draw.circle(points[0], 0.42 * scale, (226, 190, 160))
    for wrist, rotation in zip(_WRIST_INDICES, (angle, 0), strict=True):
        (x, y), radius = points[wrist], 0.5 * scale
        for sector in range(8):
            color = (240, 205, 170) if sector % 2 else (120, 70, 50)
            start = rotation + 45 * sector
            box = (x - radius, y - radius, x + radius, y + radius)
            draw.pieslice(box, start, start + 45, color)
    return np.asarray(image.reduce(_SUPERSAMPLING))
