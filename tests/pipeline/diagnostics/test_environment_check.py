import pytest

from pipeline.diagnostics.environment_check import CHECKS, SelfTestError
from pipeline.video import encoder


def test_the_decoder_check_detects_incorrect_gray_levels(monkeypatch):
    assert "expected frames" in CHECKS["PyAV"]()
    write_video = encoder.write_video

    def write_limited_range_video(path, images, timestamps):
        write_video(path, (image.clip(16, 235) for image in images), timestamps)

    monkeypatch.setattr(encoder, "write_video", write_limited_range_video)
    with pytest.raises(SelfTestError, match="gray levels differ"):
        CHECKS["PyAV"]()
