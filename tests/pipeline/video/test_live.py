import os
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice
from types import SimpleNamespace

import av
import numpy as np
import pytest

from pipeline.errors import VideoError
from pipeline.video import live
from tests.helpers import encode_video, wait_until

FRAME_COUNT = 30


@pytest.fixture
def url(tmp_path, monkeypatch):
    """A loopback server whose /stream drops the connection after one second of video."""
    images = [np.full((48, 64, 3), 8 * index, np.uint8) for index in range(FRAME_COUNT)]
    content = encode_video(tmp_path / "a.ts", images).read_bytes()

    class StreamHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/stream" else 404)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(live, "_RECONNECT_SECONDS", 0.01)
    with HTTPServer(("127.0.0.1", 0), StreamHandler) as server:
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield f"http://user:secret@127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_a_dropped_stream_reconnects_with_increasing_times(url, capsys, monkeypatch):
    monkeypatch.setattr(live, "MAX_DELAY_SECONDS", 5)
    frames = list(islice(live.LiveSource(f"{url}/stream"), 2 * FRAME_COUNT))
    levels = [frame.frame.to_rgb_array().mean() for frame in frames]
    restart = int(np.flatnonzero(np.diff(levels) < 0)[0]) + 1
    assert restart >= FRAME_COUNT - 3  # a broken connection loses the decoder's delayed frames
    assert levels[: 2 * restart] == pytest.approx(2 * list(range(0, 8 * restart, 8)), abs=3)
    assert np.diff([frame.timestamp for frame in frames]).min() > 0
    assert "reconnecting" in (log := capsys.readouterr().err) and "secret" not in log


def test_a_slow_consumer_gets_recent_frames(url):
    frames = iter(source := live.LiveSource(f"{url}/stream"))
    next(frames)
    wait_until(lambda: source.dropped_count >= 10)
    assert next(frames).timestamp > 10 / 30
    frames.close()


@contextmanager
def pipe_to_standard_input(path):
    original_stdin = os.dup(0)
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as producer:
        os.dup2(producer.stdout.fileno(), 0)
        try:
            yield
        finally:
            os.dup2(original_stdin, 0)
            os.close(original_stdin)


@pytest.mark.parametrize("suffix", [".avi", ".mkv"])
def test_a_piped_file_keeps_its_frames_and_times_for_a_slow_consumer(tmp_path, suffix):
    images = [np.full((48, 64, 3), 8 * index, np.uint8) for index in range(FRAME_COUNT)]
    with pipe_to_standard_input(encode_video(tmp_path / f"a{suffix}", images, options={"bf": "2"})):
        frames = iter(live.LiveSource("-"))
        timestamps = [next(frames).timestamp]
        time.sleep(1.2)  # longer than the video
        timestamps += [frame.timestamp for frame in frames]
    assert timestamps == pytest.approx(np.arange(FRAME_COUNT) / 30, abs=0.11)


@pytest.mark.parametrize("container_format", ["avi", "matroska", "mpegts", "flv", "nut"])
def test_a_piped_stream_drops_frames_for_a_slow_consumer(tmp_path, container_format):
    with (tmp_path / "stream").open("wb") as file:
        unseekable = SimpleNamespace(write=file.write)
        with av.open(unseekable, "w", container_format) as container:
            stream = container.add_stream("libx264", 30, width=64, height=48)
            for _ in range(FRAME_COUNT):
                container.mux(stream.encode(av.VideoFrame(64, 48)))
            container.mux(stream.encode())
    with pipe_to_standard_input(tmp_path / "stream"):
        frames = iter(source := live.LiveSource("-"))
        next(frames)
        wait_until(lambda: source.dropped_count, timeout_seconds=10)
        assert sum(1 for _ in frames) < FRAME_COUNT - 1


def test_an_error_omits_the_password(url):
    with pytest.raises(
        VideoError, match=r"^http://127.0.0.1:\d+/missing: cannot be read"
    ) as details:
        list(live.LiveSource(f"{url}/missing?password=secret"))
    assert "secret" not in str(details.value)
