"""A run's inference files as one `.jolo` archive, without training state, paths or clip names."""

import json
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from models.run import Run
from models.stream_names import STREAM_MODALITIES
from pipeline.errors import JoloError
from pipeline.utils.files import create_atomic_path
from pipeline.utils.limits import require_within_limit

ARCHIVE_SUFFIX = ".jolo"
_MAX_ARCHIVE_BYTES = 4 << 30
_MEMBER_NAMES = {
    "run.json",
    "fusion.json",
    "rejection.json",
    *(f"streams/{name}/weights.safetensors" for name in STREAM_MODALITIES),
}


def write_archive(run: Run, path: Path) -> None:
    run.load_fusion()  # rejects an outdated one
    with (
        create_atomic_path(path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        archive.writestr("run.json", json.dumps(replace(run, data=Path()).to_json(), indent=1))
        for name in sorted(_MEMBER_NAMES - {"run.json"}):
            if (run.directory / name).exists():
                archive.write(run.directory / name, name)


@contextmanager
def open_run_or_archive(path: Path) -> Iterator[Run]:
    """Yield a run directory, or an archive's contents, which exist only inside the block."""
    if not path.is_file():
        yield Run.open(path)
        return
    with tempfile.TemporaryDirectory() as directory:
        try:
            with zipfile.ZipFile(path) as archive:
                members = [
                    member for member in archive.infolist() if member.filename in _MEMBER_NAMES
                ]
                byte_count = sum(member.file_size for member in members)
                require_within_limit(path, "uncompressed bytes", byte_count, _MAX_ARCHIVE_BYTES)
                archive.extractall(directory, members)
            yield Run.open(directory)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise JoloError(
                f"{path}: not a run or a complete {ARCHIVE_SUFFIX} file ({error})"
            ) from error
        except JoloError as error:
            raise JoloError(str(error).replace(directory, str(path))) from error
