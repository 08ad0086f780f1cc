"""Selection of a layout from the joint names or numbers that a file declares."""

import re
from pathlib import Path

from pipeline.errors import JoloError
from pipeline.poses.formats.options import PoseReadOptions, resolve_layout
from pipeline.poses.layouts import LAYOUTS, Layout

_NUMBERED_JOINT = re.compile(r"(?:pose|landmark|lm|keypoint|kp|joint|point)*(\d+)")
_MEDIAPIPE_ALIASES = {
    "mouthleft": "leftmouth", "mouthright": "rightmouth",
    "leftfootindex": "leftbigtoe", "rightfootindex": "rightbigtoe",
}  # fmt: skip


def _normalize_name(name: str) -> str:
    name = re.sub(r"[\W_]", "", name.casefold()).removeprefix("poselandmark")
    return _MEDIAPIPE_ALIASES.get(name, name)


def match_joint_names(
    path: Path, names: list[str], options: PoseReadOptions
) -> tuple[Layout, list[str]]:
    """Return a layout, and the element of `names` for each of its joints."""
    names_by_key = {_normalize_name(name): name for name in names}
    layouts = sorted(LAYOUTS.values(), key=lambda layout: -len(layout.joints))
    if options.layout and options.layout.name not in LAYOUTS:
        layouts.insert(0, options.layout)
    for layout in layouts:
        keys = list(map(_normalize_name, layout.joints))
        if names_by_key.keys() >= set(keys):
            return layout, [names_by_key[key] for key in keys]
    matches = ((_NUMBERED_JOINT.fullmatch(key), name) for key, name in names_by_key.items())
    numbered = sorted((int(match[1]), name) for match, name in matches if match)
    if numbered and numbered[0][0] <= 1 and numbered[-1][0] - numbered[0][0] == len(numbered) - 1:
        return resolve_layout(path, len(numbered), options), [name for _, name in numbered]
    expected = f"the joints of layout {options.layout.name}" if options.layout else "a known layout"
    raise JoloError(
        f"{path}: has the joints {', '.join(names[:40])}; expected {expected}. "
        "Pass --layout with a layout file that uses these names"
    )
