"""Generating small inputs, and running the CLI."""

import csv
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import cli
from pipeline.config import FeatureConfig
from pipeline.datasets.types import FULL_CLIP_RANGE, ClipSources
from pipeline.features.extract import FeatureRequest, extract_features
from pipeline.features.source_reader import DecoderOptions, SourceReader
from pipeline.flow.solvers import build_solver
from pipeline.poses.layouts import JOLO14
from pipeline.poses.sequence import PoseSequence

PROJECT_DIRECTORY = Path(__file__).parent.parent
# A standing jolo14 figure, 100 px high and centered on the origin.
STANDING_POSE = np.array([
    (0, -50), (0, -36), (-12, -34), (-18, -18), (-28, -4), (12, -34), (18, -18), (28, -4),
    (-8, 2), (-9, 26), (-10, 50), (8, 2), (9, 26), (10, 50),
], np.float32)  # fmt: skip


def run_jolo(*arguments, status=0):
    result = CliRunner().invoke(cli.main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def start_jolo(*arguments, **options):
    command = [sys.executable, PROJECT_DIRECTORY / "cli.py", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, start_new_session=True, **pipes, **options)


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.02)


def read_failures(output_directory):
    with (output_directory / "failures.csv").open() as file:
        return {row["clip"]: row["reason"] for row in csv.DictReader(file)}


def encode_video(
    path, images, *, codec="libx264", fps=30, pixel_format="yuv420p", timestamps=None, **extras
):
    """Write RGB images as a video. `rotation` stores them rotated and tagged, in degrees."""
    import av

    options = {
        "libx264": {"crf": "8", "preset": "veryfast", "g": "30", "mbtree": "0"},
        "libx265": {"crf": "8", "preset": "ultrafast", "x265-params": "log-level=none"},
        "libvpx-vp9": {"crf": "8", "b": "0", "deadline": "realtime", "cpu-used": "8"},
        "libsvtav1": {"crf": "8", "preset": "11"},
        "ffv1": {},
    }.get(codec, {"qmin": "2", "qmax": "2"}) | extras.get("options", {})
    rotation = extras.get("rotation", 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=extras.get("container_options", {})) as file:
        stream = file.add_stream(codec, fps, options)
        stream.codec_context.pix_fmt = pixel_format
        stream.codec_context.thread_count = 1  # with mbtree off, this is deterministic
        tick = stream.codec_context.time_base = Fraction(1, fps if timestamps is None else 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        if extras.get("bt709"):
            stream.codec_context.colorspace = 1
        for index, image in enumerate(images):
            stored = np.ascontiguousarray(np.rot90(image, -rotation // 90))
            if not index:
                stream.codec_context.height, stream.codec_context.width = stored.shape[:2]
            frame = av.VideoFrame.from_ndarray(stored, "rgb24")
            if extras.get("bt709"):
                frame = frame.reformat(
                    format=pixel_format, dst_colorspace="ITU709", dst_color_range=1
                )
            frame.pts = index if timestamps is None else round(timestamps[index] / tick)
            frame.time_base = tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def trim_by_stream_copy(source, target, first_frame):
    """Drop the frames before `first` without encoding: they stay in the file under an edit list."""
    import av

    with av.open(str(source)) as input_file, av.open(str(target), "w") as output_file:
        stream = input_file.streams.video[0]
        copy = output_file.add_stream_from_template(stream)
        shift = round(first_frame / stream.average_rate / stream.time_base)
        for packet in input_file.demux(stream):
            if packet.size:
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, copy
                output_file.mux(packet)
    return target


def corrupt_packet(source, target, packet_index):
    """Zero 64 bytes in the middle of one packet, which leaves the container and headers intact."""
    import av

    with av.open(str(source)) as file:
        packet = list(file.demux(video=0))[packet_index]
    content, middle = bytearray(source.read_bytes()), packet.pos + packet.size // 2
    content[middle : middle + 64] = bytes(64)
    target.write_bytes(content)
    return target


def compute_texture(positions, seed=0):
    """Smooth gray levels at complex coordinates, so any motion can be drawn exactly."""
    rng = np.random.default_rng(seed)
    waves = rng.uniform(0.15, 0.5, 10) * np.exp(2j * np.pi * rng.random(10))
    return 128 + 15 * sum(np.cos((wave * positions).real + 40 * abs(wave)) for wave in waves)


def create_grid(width, height):
    return np.arange(width) + 1j * np.arange(height)[:, None]


def convert_to_rgb(levels):
    return np.dstack([np.clip(levels, 0, 255).round().astype(np.uint8)] * 3)


def create_standing_poses(frames, x=80, y=64, scale=1):
    """(frames, 1, 14, 2) keypoints of one still figure."""
    return np.tile(STANDING_POSE * scale + np.float32((x, y)), (frames, 1, 1, 1))


def save_poses(path, keypoints, layout="jolo14", **extras):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, keypoints=keypoints, layout=layout, **extras)
    return path


def extract_clip_features(
    video,
    poses,
    modalities=("jfp",),
    *,
    reader="av",
    time_range=FULL_CLIP_RANGE,
    depth=None,
    **overrides,
):
    settings = FeatureConfig(**{"dataset": "custom", "layout": JOLO14, "dimensions": 2} | overrides)
    sources = ClipSources("clip", *(path and str(path) for path in (poses, video, depth)))
    solver = build_solver(settings.flow, settings.solver, None)
    source_reader = SourceReader(sources, settings, DecoderOptions(reader))
    [features] = extract_features(source_reader, [FeatureRequest(time_range, modalities)], solver)
    for error in features.errors.values():
        raise error
    return features.arrays


def estimate_rotation(cells):
    """The rotation in radians, clockwise on screen, that best explains (..., 8, 8, 2) cells.

    The outer ring is left out: total variation flattens it, in OpenCV's solver as in ours.
    """
    cells, positions = cells[..., 1:-1, 1:-1, :], 4 * (create_grid(6, 6) - (2.5 + 2.5j))
    flow = cells[..., 0].astype(float) + 1j * cells[..., 1]
    return (flow * positions.conj()).imag.sum(axis=(-2, -1)) / (abs(positions) ** 2).sum()


def format_ntu_skeleton(frames):
    """An NTU `.skeleton` file. Each frame is a list of (body id, (25, 3) metres)."""
    lines = [str(len(frames))]
    for bodies in frames:
        lines.append(str(len(bodies)))
        for body, joints in bodies:
            lines += [f"{body} 0 1 1 1 1 0 0.02 0.05 2", "25"]
            for x, y, z in joints:
                depth_xy = (256 + 365 * x / z, 212 - 365 * y / z) if z else (0, 0)
                color = (960 + 1060 * x / z, 540 - 1060 * y / z) if z else (0, 0)
                lines.append(
                    " ".join(f"{v:.6g}" for v in (x, y, z, *depth_xy, *color)) + " 0 0 0 0 2"
                )
    return "\n".join(lines) + "\n"


def create_kinect_body(frame, x=0.0, sway=0.1):
    """A (25, 3) upright body that sways from side to side."""
    joints = np.random.default_rng(0).uniform((-0.25, -0.8, 2.9), (0.25, 0.8, 3.1), (25, 3))
    return joints + np.array([x + sway * np.sin(frame / 8), 0, 0])


def write_tiny_dataset(root, clips, frames=8):
    """Class directories of small clips that all have the same video."""
    images = [
        convert_to_rgb(compute_texture(create_grid(64, 48) + index)) for index in range(frames)
    ]
    content = encode_video(root / ".source.mp4", images).read_bytes()
    for index in range(clips):
        stem = root / f"class{index % 2}" / f"{index:04}"
        save_poses(
            stem.with_suffix(".npz"), create_standing_poses(frames, 30 + index / clips, 24, 0.4)
        )
        stem.with_suffix(".mp4").write_bytes(content)
    return root


class StubEstimator:
    layout, version, call_count = JOLO14, 1, 0

    @property
    def identity(self):
        return f"mediapipe-{self.version}"

    def start_session(self, size, max_person_count):
        return lambda frame, _: list(create_standing_poses(1, size[0] / 2, size[1] / 2, 0.3)[0])

    def estimate_poses(self, video):
        self.call_count += 1
        width, height = video.size
        x = width / 2 + self.version
        keypoints = create_standing_poses(len(video.timestamps), x, height / 2, height / 120)
        keypoints[[not frame.to_rgb_array().any() for frame in video.read_frames()]] = np.nan
        return PoseSequence(self.layout, keypoints, frame_size=video.size)
