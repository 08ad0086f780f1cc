"""Input size limits. They exceed all realistic input, and reject malformed files early."""

from pathlib import Path

from pipeline.errors import JoloError

MAX_FRAME_SIZE = 8192
MAX_FRAME_COUNT = 2_000_000  # 18 hours at 30 fps
MAX_PERSONS_PER_FRAME = 100
MAX_JOINT_COUNT = 512
MAX_POSE_FILE_BYTES = 4 << 30
MAX_POSE_JOINT_SLOTS = 400_000_000  # frames x maximum persons per frame x joints
PATCH_SIZE_RANGE = (4, 1024)


def require_within_limit(source: Path, unit: str, count: int, limit: int) -> None:
    if not 0 <= count <= limit:
        raise JoloError(f"{source}: {count:,} {unit}, but the limit is {limit:,}")
