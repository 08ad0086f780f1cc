import numpy as np
import pytest

from pipeline.visualization.drawing import Canvas, colorize_flow


def test_hue_encodes_the_flow_direction_and_zero_flow_is_white():
    right, down_left, up_left = (1, 0), (-0.5, 0.866), (-0.5, -0.866)
    colors = np.asarray(colorize_flow(np.array([[right, down_left, up_left, (0, 0)]]), 1), int)
    expected = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)]
    assert colors[0] == pytest.approx(np.array(expected), abs=8)


def test_a_patch_box_is_scaled_with_the_canvas():
    canvas = Canvas(np.zeros((40, 60, 3), np.uint8), scale=3)
    canvas.draw_patch(np.array([30, 10]), 5, None)  # covers pixels 28 to 32 and 8 to 12
    assert canvas.image.getbbox() == (84, 24, 99, 39)
