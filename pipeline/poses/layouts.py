"""Joint layouts. A joint name denotes the same anatomical landmark in every layout.

Left and right are anatomical, so Kinect's mirrored "left" joints are named right.
"""

from dataclasses import dataclass, replace

from pipeline.errors import JoloError


@dataclass(frozen=True)
class Layout:
    name: str
    joints: tuple[str, ...]
    parents: tuple[int, ...]  # parent index per joint; the center joint is its own parent

    @property
    def center(self) -> int:
        return next(joint for joint, parent in enumerate(self.parents) if joint == parent)

    @property
    def flip_indices(self) -> list[int]:
        """The index of each joint's left-right counterpart, or of the joint itself if unpaired."""
        opposite = {"left": "right", "right": "left"}
        names = (joint.partition("_") for joint in self.joints)
        flipped = tuple(opposite.get(side, side) + sep + part for side, sep, part in names)
        if flipped == self.joints or set(flipped) != set(self.joints):
            raise JoloError(
                f"cannot flip layout {self.name}: name its paired joints left_X and right_X"
            )
        return [self.joints.index(name) for name in flipped]

    @property
    def bones(self) -> list[tuple[int, int]]:
        """(joint, parent) pairs."""
        return [(joint, parent) for joint, parent in enumerate(self.parents) if joint != parent]

    @property
    def anchor_layout(self) -> "Layout":
        """The patch centers: the paper's 14 joints, or every joint of a custom layout."""
        return JOLO14 if self.name in LAYOUTS else self

    def get_source_joints(self, target: "Layout") -> list[tuple[int, int]]:
        """Return, per joint of `target`, the indices of the two joints whose midpoint it is."""
        indices = {name: index for index, name in enumerate(self.joints)}
        pairs = [(n, n) if n in indices else _JOINT_FALLBACKS.get(n, (n, n)) for n in target.joints]
        named_pairs = zip(target.joints, pairs, strict=True)
        if missing := [name for name, pair in named_pairs if not indices.keys() >= set(pair)]:
            raise JoloError(
                f"cannot convert {self.name} poses to {target.name}: missing joints "
                f"{', '.join(missing)}. Provide poses that have these joints"
            )
        return [(indices[first], indices[second]) for first, second in pairs]


_JOINT_FALLBACKS = {
    "neck": ("left_shoulder", "right_shoulder"),
    "mid_hip": ("left_hip", "right_hip"),
    "nose": ("head", "head"),
}


def _parse_layout(name: str, joints: str, parents: str) -> Layout:
    """In `joints`, `right:a,b` expands to right_a right_b, and `pairs:a` to left_a right_a."""
    names = []
    for token in joints.split():
        side, _, parts = token.rpartition(":")
        prefixes = {"": [""], "pairs": ["left_", "right_"]}.get(side, [f"{side}_"])
        names += [prefix + part for part in parts.split(",") for prefix in prefixes]
    return Layout(name, tuple(names), tuple(map(int, parents.split())))


_OPENPOSE_ARMS = "nose neck right:shoulder,elbow,wrist left:shoulder,elbow,wrist"
_OPENPOSE_LEGS = "right:hip,knee,ankle left:hip,knee,ankle"
_OPENPOSE_FACE = "right:eye left:eye right:ear left:ear"
_COCO = "nose pairs:eye,ear,shoulder,elbow,wrist,hip,knee,ankle"
_KINECT_LIMBS = (
    "right:shoulder,elbow,wrist,hand left:shoulder,elbow,wrist,hand "
    "right:hip,knee,ankle,foot left:hip,knee,ankle,foot"
)

JOLO14 = _parse_layout(
    "jolo14", f"{_OPENPOSE_ARMS} {_OPENPOSE_LEGS}", "1 1 1 2 3 1 5 6 2 8 9 5 11 12"
)
_BUILT_IN_LAYOUTS = (
    JOLO14,
    _parse_layout(
        "kinect25",
        f"mid_hip spine throat head {_KINECT_LIMBS} neck right:hand_tip,thumb left:hand_tip,thumb",
        "1 20 20 2 20 4 5 6 20 8 9 10 0 12 13 14 0 16 17 18 20 22 7 24 11",
    ),
    _parse_layout(
        "kinect20-utd",
        f"head neck spine mid_hip {_KINECT_LIMBS}",
        "1 1 1 2 1 4 5 6 1 8 9 10 3 12 13 14 3 16 17 18",
    ),
    _parse_layout(
        "kinect20",
        f"mid_hip spine neck head {_KINECT_LIMBS}",
        "1 2 2 2 2 4 5 6 2 8 9 10 0 12 13 14 0 16 17 18",
    ),
    _parse_layout(
        "openpose18",
        f"{_OPENPOSE_ARMS} {_OPENPOSE_LEGS} {_OPENPOSE_FACE}",
        "1 1 1 2 3 1 5 6 2 8 9 5 11 12 0 0 14 15",
    ),
    _parse_layout(
        "body25",
        f"{_OPENPOSE_ARMS} mid_hip {_OPENPOSE_LEGS} {_OPENPOSE_FACE} "
        "left:big_toe,small_toe,heel right:big_toe,small_toe,heel",
        "1 1 1 2 3 1 5 6 1 8 9 10 8 12 13 0 0 15 16 14 19 14 11 22 11",
    ),
    _parse_layout("coco17", _COCO, "0 0 0 1 2 0 0 5 6 7 8 5 6 11 12 13 14"),
    _parse_layout(
        "halpe26",
        f"{_COCO} head_top neck mid_hip pairs:big_toe,small_toe,heel",
        "18 0 0 1 2 18 18 5 6 7 8 19 19 11 12 13 14 0 18 18 15 16 20 21 15 16",
    ),
    _parse_layout(
        "mediapipe33",
        "nose left:eye_inner,eye,eye_outer right:eye_inner,eye,eye_outer "
        "pairs:ear,mouth,shoulder,elbow,wrist,pinky,index,thumb,hip,knee,ankle,heel,big_toe",
        "0 0 1 2 0 4 5 3 6 0 0 0 0 11 12 13 14 15 16 15 16 15 16 11 12 23 24 25 26 27 28 27 28",
    ),
)
LAYOUTS = {layout.name: layout for layout in _BUILT_IN_LAYOUTS}


def replace_parents(layout: Layout, overrides: dict[int, int]) -> Layout:
    parents = tuple(overrides.get(joint, parent) for joint, parent in enumerate(layout.parents))
    return replace(layout, parents=parents)
