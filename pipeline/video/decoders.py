"""Selects the decoder for a video file or an image directory."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import VideoError
from pipeline.video.frame import VideoDecoder

if TYPE_CHECKING:
    from pipeline.video.nvdec import NvdecReader

READERS = {"av": "pipeline.video.pyav", "decord": "pipeline.video.decord"}  # imported on use


def open_video(
    path: Path, reader: str = "av", fps: float = 30, nvdec: "NvdecReader | None" = None
) -> VideoDecoder:
    """Open a video file with `reader`, or a directory of images at `fps`."""
    if not path.exists():
        raise VideoError(f"{path}: no such video")
    if path.is_dir():
        from pipeline.video.images import open_image_directory

        return open_image_directory(path, fps)
    return import_module(READERS[reader]).open_video(path, nvdec)
