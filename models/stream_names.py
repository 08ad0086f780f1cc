"""The name and modality of each stream. Does not import PyTorch."""

from pipeline.config import MODALITIES, SKELETON
from pipeline.errors import JoloError

APPEARANCE = "appearance"
STREAM_MODALITIES = {
    **dict.fromkeys(("joint", "bone", "joint-motion", "bone-motion"), SKELETON),
    **{modality: modality for modality in MODALITIES if modality != "frames"},
    APPEARANCE: "frames",
}


def parse_stream_name(text: str) -> str:
    name = text.lower().replace("_", "-")
    if name not in STREAM_MODALITIES:
        raise JoloError(f"unknown stream {text!r}; expected one of {', '.join(STREAM_MODALITIES)}")
    return name
