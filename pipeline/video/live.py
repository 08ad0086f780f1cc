"""Live sources: cameras, network streams and standard input."""

import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import av

from pipeline.errors import VideoError
from pipeline.video.frame import Frame
from pipeline.video.probe import get_orientation
from pipeline.video.pyav import PyavFrame

MAX_DELAY_SECONDS = 0.5  # of the queued frames
_NETWORK_TIMEOUT_SECONDS, _RECONNECT_SECONDS = 10, 1
_CLOCK_RESET_SECONDS = 0.5
_MAX_FILE_SECONDS = 86_400  # a streamed AVI declares a placeholder duration of months
_PIPE_HINT = ". Most MP4 and MOV files need seeking: pass the path, or pipe Matroska or MPEG-TS"
_PROTOCOLS = "http,https,tcp,tls,udp,rtp,rtmp,rtmps,srt,crypto"  # never local files


class LiveFrame(NamedTuple):
    frame: Frame
    size: tuple[int, int]
    timestamp: float  # seconds from the first frame


def redact_source(source: str) -> str:
    """Remove a URL's user information and query, either of which may hold a password."""
    return re.sub(r"://.*@", "://", source, flags=re.DOTALL).partition("?")[0]


def _open_container(source: str) -> Any:
    if source == "-":
        return av.open("pipe:0", options={"protocol_whitelist": "pipe"})
    if "://" not in source:
        return av.open(f"/dev/video{source}" if source.isdecimal() else source, format="v4l2")
    options = {
        "protocol_whitelist": _PROTOCOLS,
        "rtsp_transport": "tcp",
        "analyzeduration": "500000",
    }
    return av.open(source, options=options, timeout=_NETWORK_TIMEOUT_SECONDS)


class LiveSource:
    """Decodes in a thread, and drops the oldest frames when the consumer is slower than real time.

    A file, which declares its duration, always waits for the consumer instead.
    """

    def __init__(self, source: str) -> None:
        self._source, self.name = source, redact_source(source)
        self._queue: deque[LiveFrame] = deque()
        self._condition = threading.Condition()
        self._is_stopped = self._is_exhausted = self._is_file = False
        self._error: Exception | None = None
        self._start_time: float | None = None  # of the first frame, on the monotonic clock
        self._last_timestamp, self._size = -1e-3, (0, 0)
        self.dropped_count = 0

    def stop(self) -> None:
        """End the iteration. Safe in a signal handler."""
        self._is_stopped = True

    def __iter__(self) -> Iterator[LiveFrame]:
        threading.Thread(target=self._read_until_end, daemon=True).start()
        try:
            while not self._is_stopped:
                with self._condition:
                    self._condition.wait_for(lambda: self._queue or self._is_exhausted, 0.1)
                    if self._is_exhausted and not self._queue:
                        break
                    frame = self._queue.popleft() if self._queue else None
                    self._condition.notify()
                if frame:
                    yield frame
        finally:
            self.stop()
        if self._error:
            raise self._error

    def _read_until_end(self) -> None:
        try:
            while self._read_connection() and not self._is_stopped:
                print(f"{self.name}: disconnected; reconnecting", file=sys.stderr)
                time.sleep(_RECONNECT_SECONDS)
        except Exception as error:  # raised in the consumer's thread
            self._error = error
        with self._condition:
            self._is_exhausted = True
            self._condition.notify()

    def _read_connection(self) -> bool:
        """Read until the connection ends. Return whether to reconnect."""
        is_url = "://" in self._source
        try:
            with _open_container(self._source) as container:
                if not container.streams.video:
                    raise VideoError(f"{self.name}: contains no video stream")
                is_finite = 0 < (container.duration or 0) / av.time_base < _MAX_FILE_SECONDS
                self._is_file = is_finite and (not is_url or (container.size or 0) > 0)
                self._read_frames(container)
        except (av.FFmpegError, OSError) as error:
            if not is_url or self._start_time is None:
                # The exception's own text has the URL, and so the password.
                hint = _PIPE_HINT * (self._source == "-")
                raise VideoError(f"{self.name}: cannot be read: {error.strerror}{hint}") from None
            return True
        return is_url and not self._is_file

    def _read_frames(self, container: Any) -> None:
        stream, offset = container.streams.video[0], None
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:  # a stream may start between keyframes, or lose packets
                continue
            for frame in frames:
                if self._is_stopped:
                    return
                self._start_time = self._start_time or time.monotonic()
                next_timestamp = self._last_timestamp + 1 / float(stream.guessed_rate or 25)
                if frame.time is not None and offset is None:
                    offset = self._get_elapsed_seconds() * (self._last_timestamp >= 0) - frame.time
                timestamp = next_timestamp if frame.time is None else frame.time + (offset or 0)
                if timestamp < self._last_timestamp - _CLOCK_RESET_SECONDS:
                    offset = next_timestamp - frame.time
                if timestamp <= self._last_timestamp:  # also an AVI's times, in decoding order
                    timestamp = next_timestamp
                self._enqueue_frame(frame, timestamp)

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - (self._start_time or 0)

    def _enqueue_frame(self, frame: Any, timestamp: float) -> None:
        def is_full() -> bool:
            return bool(self._queue) and timestamp - self._queue[0].timestamp > MAX_DELAY_SECONDS

        self._last_timestamp = timestamp
        self._size = self._size if any(self._size) else (frame.width, frame.height)
        orientation = get_orientation(frame)
        upright = PyavFrame(frame.reformat(*self._size), orientation)
        with self._condition:
            while self._is_file and is_full() and not self._is_stopped:
                self._condition.wait(0.1)  # `stop` cannot notify from a signal handler
            self._condition.wait_for(lambda: not is_full(), timestamp - self._get_elapsed_seconds())
            while is_full():
                self._queue.popleft()
                self.dropped_count += 1
            self._queue.append(
                LiveFrame(upright, orientation.transform_size(self._size), timestamp)
            )
            self._condition.notify()
