import numpy as np
import pytest

from pipeline import JoloError, Shards
from pipeline.config import FeatureConfig
from pipeline.poses.layouts import JOLO14
from pipeline.shards.format import ClipMetadata, ShardHeader, write_shard


def write_generation(directory, generation, partition="0/1", **overrides):
    """Write a shard with one clip, "a", whose only value is `generation`."""
    settings = FeatureConfig("custom", JOLO14, 2, **overrides)
    header = ShardHeader("skeleton", settings, ("wave",), partition, generation, ())
    write_shard(directory, header, [(ClipMetadata("a", 0, "wave"), np.array([generation]))])


def test_the_highest_generation_takes_precedence_over_the_file_name(tmp_path):
    write_generation(tmp_path, 1, "1/2")
    write_generation(tmp_path, 2, "0/1")
    assert Shards(tmp_path).read("a").tolist() == [2]


def test_shards_with_different_settings_are_rejected(tmp_path):
    write_generation(tmp_path, 1, fps=25)
    write_generation(tmp_path, 2, fps=50)
    with pytest.raises(JoloError, match=r"fps 25\.0, not 50\.0"):
        Shards(tmp_path)
