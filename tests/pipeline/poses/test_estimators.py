import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pipeline.errors import JoloError
from pipeline.poses.estimators import mediapipe

MODEL_CONTENT = b"pose landmarker weights"


@pytest.fixture
def requested_paths(monkeypatch):
    """Point MODEL_URL at a loopback server of MODEL_CONTENT, and yield its request log."""
    paths = []

    class ModelHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", str(len(MODEL_CONTENT)))
            self.end_headers()
            self.wfile.write(MODEL_CONTENT)

    with HTTPServer(("127.0.0.1", 0), ModelHandler) as server:
        url = f"http://127.0.0.1:{server.server_port}/model.task"
        monkeypatch.setattr(mediapipe, "MODEL_URL", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield paths
        server.shutdown()
        thread.join()


def test_fetch_bundle_caches_only_a_file_with_the_expected_hash(
    tmp_path, monkeypatch, requested_paths
):
    pytest.importorskip("pooch")
    monkeypatch.delenv("JOLO_POSE_MODEL", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cached_path = tmp_path / "jolo/model.task"

    monkeypatch.setattr(mediapipe, "MODEL_SHA256", hashlib.sha256(b"other weights").hexdigest())
    with pytest.raises(JoloError, match=r"SHA256.*does not match"):
        mediapipe.fetch_bundle()
    assert not any(cached_path.parent.iterdir())

    monkeypatch.setattr(mediapipe, "MODEL_SHA256", hashlib.sha256(MODEL_CONTENT).hexdigest())
    assert mediapipe.fetch_bundle() == cached_path
    assert cached_path.read_bytes() == MODEL_CONTENT
    assert mediapipe.fetch_bundle() == cached_path
    assert requested_paths == ["/model.task"] * 2  # the third call is a cache hit
