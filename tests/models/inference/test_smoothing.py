import numpy as np
import pytest

from models.inference.smoothing import LabelSmoother

# A window's probabilities, and whether it is unknown. A capital is a confident window.
WINDOWS = {
    "A": ((0.98, 0.01, 0.01), False),
    "B": ((0.01, 0.98, 0.01), False),
    "b": ((0.3, 0.6, 0.1), False),
    "-": ((0.4, 0.3, 0.3), False),
    "u": ((0.7, 0.2, 0.1), True),
}


def select_labels(windows, is_enabled):
    smoother = LabelSmoother("abc", 0.5, is_enabled)
    pairs = (WINDOWS[name] for name in windows)
    return "".join((smoother.select_label(np.array(p), flag)[0] or "-")[0] for p, flag in pairs)


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ("AbA-AuA", "aaaaaaa"),
        ("ABA", "aba"),
        ("Abbb", "aabb"),
        ("-A---", "-aa--"),
        ("uAuuA", "uaaua"),
    ],
)
def test_a_label_persists_through_one_low_confidence_window_but_not_a_confident_one(
    windows, expected
):
    assert select_labels(windows, is_enabled=True) == expected
    assert select_labels(windows, is_enabled=False) == windows.lower()
