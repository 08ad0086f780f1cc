import os

import pytest

from pipeline.utils.digests import get_file_signature
from pipeline.utils.files import create_atomic_path


def test_failed_atomic_write_keeps_the_original_and_removes_the_temporary_file(tmp_path):
    (path := tmp_path / "a.txt").write_text("original")
    with pytest.raises(RuntimeError), create_atomic_path(path) as temporary_path:
        temporary_path.write_text("partial")
        raise RuntimeError
    assert path.read_text() == "original"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["a.png", "."])
def test_signature_changes_when_a_file_is_rewritten_with_the_same_size(tmp_path, name):
    (path := tmp_path / "a.png").write_text("old")
    os.utime(path, (1000, 1000))
    signature = get_file_signature(tmp_path / name)
    assert get_file_signature(tmp_path / name) == signature
    path.write_text("new")
    assert get_file_signature(tmp_path / name) != signature
