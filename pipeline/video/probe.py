"""Video metadata, read from the packets without decoding the stream."""

import math
from array import array
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice, pairwise
from pathlib import Path
from typing import Any

import av
import numpy as np

from pipeline.errors import VideoError
from pipeline.utils.limits import MAX_FRAME_COUNT, MAX_FRAME_SIZE, require_within_limit
from pipeline.utils.watchdog import send_heartbeat
from pipeline.video.frame import Orientation

_MAX_NOT_CODED_VOP_BYTES = 16
_CONCATENABLE_CONTAINERS = ("mpegts", "mpeg")


@dataclass(frozen=True)
class VideoMetadata:
    path: Path
    container: str
    codec: str
    size: tuple[int, int]  # (width, height) of the first frame, upright
    orientation: Orientation
    timestamps: np.ndarray
    hidden_frame_count: int  # stored but not displayed, as after trimming by stream copy
    not_coded_indices: frozenset[int]  # of the packets that contain no frame

    @property
    def coded_size(self) -> tuple[int, int]:
        return self.orientation.transform_size(self.size)


@contextmanager
def open_video_stream(path: Path, **options: Any) -> Iterator[Any]:
    """Yield the file's video stream. FFmpeg errors inside the block are raised as VideoError."""
    try:
        if not path.stat().st_size:
            raise VideoError(f"{path}: the file is empty")
        # A playlist with a video suffix must not make FFmpeg access the network.
        local_only = {"protocol_whitelist": "file"}
        with av.open(str(path.absolute()), options=local_only, **options) as file:
            stream = file.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise VideoError(f"{path}: contains no video stream that FFmpeg can decode")
            yield stream
    except (av.FFmpegError, OSError) as error:
        raise VideoError(f"{path}: truncated, corrupt or not a video: {error.strerror}") from error


def read_packets(path: Path, stream: Any, skipped_indices: Container[int] = ()) -> Iterator[Any]:
    """Yield the packets from the first keyframe on, except those that reference earlier frames.

    `skipped_indices` index that sequence.
    """
    start_pts, is_avi = None, stream.container.format.name == "avi"
    index, previous_dts, packets = 0, None, stream.container.demux(stream)
    is_mpeg = stream.container.format.name in _CONCATENABLE_CONTAINERS
    for packet in _require_intact_packets(path, packets) if is_mpeg else packets:
        send_heartbeat()
        if is_mpeg:
            start_pts = None if _is_clock_reset(packet, previous_dts) else start_pts
            previous_dts = packet.dts
        elif packet.is_corrupt:
            raise VideoError(f"{path}: truncated or corrupt at byte {packet.pos}")
        if start_pts is None and packet.is_keyframe:
            start_pts = -np.inf if is_avi or packet.pts is None else packet.pts
        if not packet.size or start_pts is None:
            continue
        if packet.pts is None or packet.pts >= start_pts:
            if index not in skipped_indices:
                yield packet
            index += 1


def _require_intact_packets(path: Path, packets: Iterator[Any]) -> Iterator[Any]:
    for packet in packets:
        if not packet.is_corrupt:
            yield packet
            continue
        # Where transport streams were concatenated, the continuity counter restarts as well.
        window = [packet, *islice(packets, 2)]
        if not any(_is_clock_reset(second, first.dts) for first, second in pairwise(window)):
            raise VideoError(f"{path}: truncated or corrupt at byte {packet.pos}")
        yield from window


def _is_clock_reset(packet: Any, previous_dts: float | None) -> bool:
    """Whether `packet` starts a segment with its own timestamps, as in concatenated MPEG files."""
    if packet.dts is None or previous_dts is None or packet.dts >= previous_dts:
        return False
    return packet.is_keyframe


def probe_video(path: Path) -> VideoMetadata:
    with open_video_stream(path) as stream:
        context, container = stream.codec_context, stream.container.format.name
        size, codec, is_avi = (context.width, context.height), context.name, container == "avi"
        require_within_limit(path, "pixels per side", max(size), MAX_FRAME_SIZE)
        require_within_limit(path, "frames", stream.frames, MAX_FRAME_COUNT)
        indexed_count = len(stream.index_entries) if is_avi else 0  # demuxing extends the index
        max_not_coded_bytes = _MAX_NOT_CODED_VOP_BYTES if codec == "mpeg4" else int(is_avi)
        ticks, hidden_indices, segment_starts, previous_dts = array("d"), [], [], None
        short_packet_sizes: dict[int, int] = {}  # by packet index
        first_frame, context.thread_count = None, 1
        for index, packet in enumerate(read_packets(path, stream)):
            if packet.size <= max_not_coded_bytes:
                short_packet_sizes[index] = packet.size
            if first_frame is None and not is_avi:  # AVI has no display matrix
                first_frame = next(iter(packet.decode()), None)
            # Bit 4 of a VP8 frame tag is show_frame, which is 0 in an alternate reference frame.
            if packet.is_discard or (codec == "vp8" and not memoryview(packet)[0] & 0x10):
                hidden_indices.append(index)
            if container in _CONCATENABLE_CONTAINERS:
                if _is_clock_reset(packet, previous_dts):
                    segment_starts.append(index)
                previous_dts = packet.dts
            # AVI stores no presentation times, but its packets are one frame apart.
            tick = packet.dts if is_avi else packet.pts
            ticks.append(np.nan if tick is None else tick)
            if index >= MAX_FRAME_COUNT:
                raise VideoError(f"{path}: more than the limit of {MAX_FRAME_COUNT:,} frames")
        if first_frame is None and ticks and not is_avi:
            first_frame = next(iter(context.decode(None)), None)
        orientation = Orientation()
        if first_frame is not None:  # the stream's parameters may be those of a later frame
            size, orientation = (
                (first_frame.width, first_frame.height),
                get_orientation(first_frame),
            )
        not_coded = _find_not_coded_packets(path, codec, short_packet_sizes)
        if len({*hidden_indices, *not_coded}) == len(ticks) or not min(size):
            raise VideoError(f"{path}: contains no frames")

        times = _compute_packet_times(stream, np.array(ticks), segment_starts)
        if not (indexed_count == len(ticks) and _has_complete_riff_chunk(path)):
            stored_times = np.sort(np.delete(times, hidden_indices))
            _require_complete(path, stream, stored_times, len(hidden_indices))
        # One-byte packets after the first frame represent the encoder's delay, not elapsed time.
        delay = next(
            i for i in count() if short_packet_sizes.get(i + 1) != 1 or i + 1 not in not_coded
        )
        times[0] = times[delay]
        timestamps = _normalize_timestamps(np.sort(np.delete(times, [*hidden_indices, *not_coded])))
        size = orientation.transform_size(size)
        return VideoMetadata(
            path, container, codec, size, orientation, timestamps, len(hidden_indices), not_coded
        )


def get_orientation(frame: Any) -> Orientation:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return Orientation()
    # The decoded pixel (x, y) is displayed at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    sign = -1 if a * d < b * c else 1
    return Orientation(round(math.atan2(-sign * b, sign * a) / (math.pi / 2)) % 4, sign < 0)


def _find_not_coded_packets(path: Path, codec: str, sizes: dict[int, int]) -> frozenset[int]:
    """Return the keys of `sizes`, the indices of short packets, that decode to no frame.

    In MPEG-4 a short packet may instead be a static frame or the placeholder of a packed B-frame.
    """
    if codec != "mpeg4" or not sizes:
        return frozenset(sizes)
    indices = set(sizes)
    with open_video_stream(path) as stream:
        decoder = stream.codec_context
        # With `low_delay`, each packet returns its own frame. The pixels are not needed.
        options = {"flags": "+low_delay", "lowres": "3", "skip_idct": "all"}
        decoder.thread_count, decoder.options = 1, options
        for index, packet in enumerate(islice(read_packets(path, stream), max(sizes) + 1)):
            try:
                if decoder.decode(packet):
                    indices.discard(index)
            except av.InvalidDataError:
                if packet.size > 1:  # FFmpeg accepts one byte only from encoders that it identifies
                    raise
    return frozenset(indices)


def _compute_packet_times(stream: Any, ticks: np.ndarray, segment_starts: list[int]) -> np.ndarray:
    """Return each packet's time in seconds. Each segment continues the one before it."""
    interval = 1 / float(stream.guessed_rate or 25)
    is_raw_stream = stream.container.format.flags & av.format.Flags.no_timestamps.value
    if is_raw_stream or np.isnan(ticks).any():
        return np.arange(len(ticks)) * interval
    segments = np.split(ticks * float(stream.time_base), segment_starts)
    for previous, segment in pairwise(segments):
        segment += previous.max() + interval - segment.min()
    return np.concatenate(segments)


def _has_complete_riff_chunk(path: Path) -> bool:
    """If so, and every indexed packet was read, an AVI's remaining ticks are dropped frames."""
    with path.open("rb") as file:
        return 8 + int.from_bytes(file.read(8)[4:], "little") <= path.stat().st_size


def _require_complete(path: Path, stream: Any, timestamps: np.ndarray, hidden_count: int) -> None:
    """Raise VideoError if the frames end before the duration in the container header."""
    container, frame_count, end = stream.container.format.name, len(timestamps), timestamps[-1]
    interval = np.diff(timestamps).max(initial=0)
    if container == "avi":  # the header counts ticks, and a frame may last several
        duration = stream.frames * float(stream.time_base)
        is_truncated = end + max(interval, float(stream.time_base)) < duration - 1e-6
    elif "matroska" in container and "DURATION" in stream.metadata:
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        duration = 3600 * hours + 60 * minutes + seconds
        is_truncated = end + interval + 0.5 < duration
    else:
        duration = float((stream.duration or 0) * stream.time_base)
        is_truncated = frame_count + hidden_count < stream.frames and end + 2 * interval < duration
    if is_truncated:
        raise VideoError(
            f"{path}: truncated or corrupt: its {frame_count} frames end at {end:.2f} s, "
            f"but its header declares {duration:.2f} s"
        )


def _normalize_timestamps(timestamps: np.ndarray) -> np.ndarray:
    """Shift to start at 0, and space uniformly if they deviate only by the container's rounding."""
    timestamps = timestamps - timestamps[0]
    uniform = np.linspace(0, timestamps[-1], len(timestamps))
    return uniform if np.abs(timestamps - uniform).max() < 0.0011 else timestamps
