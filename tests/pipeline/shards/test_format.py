import json
import os

import h5py
import numpy as np
import pytest

from pipeline import JoloError, Shards
from pipeline.config import FeatureConfig
from pipeline.poses.layouts import JOLO14
from pipeline.shards.format import ClipMetadata, ShardHeader, open_shard, write_shard
from tests.helpers import run_jolo, write_tiny_dataset

SETTINGS = FeatureConfig("custom", JOLO14, 2)


def test_h5py_reads_a_shard_as_documented(tmp_path):
    directory = tmp_path / "out"
    root = write_tiny_dataset(tmp_path / "clips", 3)
    run_jolo("extract", "--root", root, "--out", directory, "--device", "cpu", "--workers", 1)
    with h5py.File(next(directory.glob("jfp-*.h5"))) as file:
        header, row = json.loads(file["header"][()]), file["clips"][2]
        shape = row["shape"][row["shape"] >= 0]
        values = file["values"][row["offset"] : row["offset"] + shape.prod()].reshape(shape)
        assert file.attrs["format_version"] == 2
    assert np.array_equal(values, Shards(directory).read(row["id"].decode(), "jfp"))
    assert header["classes"] == ["class0", "class1"]
    assert header["settings"]["layout"]["name"] == "jolo14"
    assert header["made_by"] == ["reader=av flow=fused device=cpu"]


@pytest.mark.parametrize("name_bytes", [b"caf\xe9", b"\xff\xfe", b"caf\xc3\xa9 \x80"])
def test_names_that_are_not_valid_utf8_survive_a_round_trip(tmp_path, name_bytes):
    name = os.fsdecode(name_bytes)  # contains surrogate escapes
    header = ShardHeader("skeleton", SETTINGS, (name, "wave"), "0/1", 1, ())
    metadata = ClipMetadata(f"{name}/{name}", 7, name, name, "default=train", (64, 48))
    array = np.arange(28, dtype=np.float32).reshape(1, 1, 14, 2)
    assert open_shard(write_shard(tmp_path, header, [(metadata, array)])).header == header
    shards = Shards(tmp_path)
    assert shards.classes == (name, "wave") and shards.ids == [metadata.id]
    assert shards.entry(metadata.id) == metadata
    assert np.array_equal(shards.read(metadata.id), array)


@pytest.mark.parametrize("original", [b"header-class", b"table-label"])
def test_a_modified_header_or_clip_table_fails_the_checksum(tmp_path, original):
    header = ShardHeader("skeleton", SETTINGS, ("header-class",), "0/1", 1, ())
    path = write_shard(tmp_path, header, [(ClipMetadata("a", 0, "table-label"), np.ones(3))])
    path.write_bytes(path.read_bytes().replace(original, original.upper()))
    with pytest.raises(JoloError, match="checksum mismatch in the header or clip table"):
        open_shard(path)
