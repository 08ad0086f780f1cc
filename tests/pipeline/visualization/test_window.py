import os

import pytest
from PIL import Image

from pipeline.visualization.window import FrameWindow
from tests.helpers import run_jolo


def test_show_without_a_display_names_the_alternative(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    output = run_jolo("predict", "run", "-", "--show", status=1).output
    assert "--show needs" in output and "--render" in output


@pytest.mark.skipif(not os.environ.get("DISPLAY"), reason="DISPLAY is not set")
def test_a_large_frame_fits_the_screen_and_escape_closes_the_window():
    import av  # noqa: F401  (its libxcb deadlocks some GUI toolkits)

    events = []
    window = FrameWindow(on_close=lambda: events.append("closed"))
    window.show_image(Image.new("RGB", (8192, 100)))
    assert window._photo.width() == window._root.winfo_screenwidth()
    window._root.focus_force()
    window._root.update()
    window._root.event_generate("<Escape>")
    window._root.destroy()
    assert events == ["closed"]
