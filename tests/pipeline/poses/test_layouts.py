import numpy as np
import pytest

from pipeline.errors import JoloError
from pipeline.poses.layout_file import find_layout
from pipeline.poses.layouts import JOLO14, LAYOUTS


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("body25", [0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14]),
        ("coco17", [0, 5.5, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15]),
        ("kinect25", [3, 20, 4, 5, 6, 8, 9, 10, 12, 13, 14, 16, 17, 18]),
        ("mediapipe33", [0, 11.5, 12, 14, 16, 11, 13, 15, 24, 26, 28, 23, 25, 27]),
    ],
)
def test_layout_maps_to_jolo14(layout, expected):
    assert np.mean(LAYOUTS[layout].get_source_joints(JOLO14), axis=1).tolist() == expected


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_built_in_layout_is_a_tree_with_14_anchors(layout):
    assert len(set(layout.joints)) == len(layout.parents) == len(layout.bones) + 1
    assert len(layout.get_source_joints(layout.anchor_layout)) == 14
    ancestors = np.arange(len(layout.joints))
    for _ in layout.joints:
        ancestors = np.take(layout.parents, ancestors)
    assert (ancestors == layout.center).all()


def test_custom_layout_uses_its_joints_as_anchors(tmp_path):
    (path := tmp_path / "tail.yaml").write_text(
        "joints: [tip, on, base]\nbones: [[base, on], [tip, on]]\ncentre: base"
    )
    layout = find_layout(path)
    assert (layout.name, layout.parents, layout.anchor_layout) == ("tail", (1, 2, 2), layout)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("joints: [a, b, c]\nbones: [[a, b]]", "no path from a to c"),
        ("joints: [a, b]\nbones: [[a, x]]", "x is not in"),
        ("joints: [a, b]\nbones: [[a, b]]\ncenter: b", "unknown keys"),
        ("plain text", "expected `joints`"),
    ],
)
def test_invalid_layout_file_error_names_the_cause(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(JoloError, match=message):
        find_layout(tmp_path / "a.yaml")
