"""Dispatch from a pose path to its format's parser."""

import tokenize
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from pipeline.errors import JoloError
from pipeline.poses.formats import POSE_FORMATS, json_files, ultralytics
from pipeline.poses.formats.frame_files import list_frame_files
from pipeline.poses.formats.options import PoseReadOptions, require_plausible_units
from pipeline.poses.sequence import PoseSequence, mark_missing_joints
from pipeline.utils import limits

# Exceptions that a parser raises, directly or through NumPy, on content of the wrong type or shape.
_PARSE_ERRORS = (
    ValueError, TypeError, LookupError, AttributeError, OverflowError, EOFError,
    zipfile.BadZipFile, zlib.error, SyntaxError, tokenize.TokenError, RecursionError,
)  # fmt: skip


def read_poses(path: Path, options: PoseReadOptions = PoseReadOptions()) -> PoseSequence:
    """Read a pose file or a directory of per-frame files. Missing joints are NaN."""
    try:
        if path.is_dir():
            files = list_frame_files(path, options.name)
            is_json = files[0][1].lower().endswith(".json")
            read = json_files.read_json_frames if is_json else ultralytics.read_label_frames
            poses = read(path, files, options)
        else:
            size = path.stat().st_size
            limits.require_within_limit(path, "bytes", size, limits.MAX_POSE_FILE_BYTES)
            if path.suffix.lower() not in POSE_FORMATS:
                raise JoloError(
                    f"{path}: not a pose file that JOLO reads; expected {', '.join(POSE_FORMATS)} "
                    "or a directory of per-frame files. Export the poses in one of these formats, "
                    "or rename the file if it contains none"
                )
            if not size:
                raise JoloError(f"{path}: the file is empty")
            read_file = resolve_name(f"{__package__}.{POSE_FORMATS[path.suffix.lower()]}")
            poses = read_file(path, options)
    except OSError as error:
        raise JoloError(f"{path}: cannot be read: {error.strerror or error}") from error
    except _PARSE_ERRORS as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else error
        raise JoloError(f"{path}: truncated or malformed pose file: {cause}") from error
    poses = mark_missing_joints(replace(poses, frame_size=options.frame_size or poses.frame_size))
    require_plausible_units(path, poses)
    return poses
