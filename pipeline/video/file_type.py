"""Identification of video files by suffix and, if that is unknown, by content."""

import os
from itertools import islice
from pathlib import Path

from pipeline.errors import VideoError
from pipeline.utils.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES

_NON_VIDEO_SUFFIXES = IMAGE_SUFFIXES | frozenset(
    ".csv .db .h5 .ini .json .log .m3u8 .mat .md .mp3 .npy .npz .pdf .pickle .pkl .py .skeleton "
    ".srt .txt .wav .xlsx .xml .yaml .yml .zip".split()
)
_TEXT_ART_CODECS = ("ansi", "bintext", "idf", "xbin")  # FFmpeg renders text files as video


def is_video_file(path: str | Path) -> bool:
    """Whether `path` has a video suffix, or an unknown one and FFmpeg decodes two frames of it."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in VIDEO_SUFFIXES:
        return True
    if suffix in _NON_VIDEO_SUFFIXES or not os.path.isfile(path):
        return False
    from pipeline.video.probe import open_video_stream

    try:
        with open_video_stream(Path(path)) as stream:
            if stream.codec_context.name in _TEXT_ART_CODECS:
                return False
            return len(list(islice(stream.container.decode(stream), 2))) == 2
    except (VideoError, ValueError):  # ValueError: metadata that is not UTF-8
        return False
