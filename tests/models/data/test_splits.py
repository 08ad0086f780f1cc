import pytest

from models.data.splits import read_split
from pipeline import JoloError
from pipeline.shards.format import ClipMetadata
from tests.models.data.helpers import FakeShards


@pytest.mark.parametrize(
    ("id_format", "subject_format"),
    [("{}-{}", "{}"), ("{}@{}-", ""), ("{}@{}-", "single")],
    ids=["eight subjects", "eight videos", "eight videos of one subject"],
)
def test_the_holdout_consists_of_whole_subjects_or_whole_videos(id_format, subject_format):
    entries = [
        ClipMetadata(id_format.format(group, i), 0, "wave", subject_format.format(group), "x=train")
        for group in "abcdefgh"
        for i in range(5)
    ]
    validation_ids = read_split(FakeShards(entries), None, 0.1).validation_ids
    assert len(validation_ids) == 10 and len({clip_id[0] for clip_id in validation_ids}) == 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [(None, ("xview", ["b"], ["c"])), ("1", ("split1", ["a"], ["b"]))],
)
def test_a_clip_may_be_absent_from_a_split(name, expected):
    splits = {"a": "split1=train", "b": "xview=train split1=test", "c": "xview=test"}
    shards = FakeShards([ClipMetadata(i, 0, "wave", "", text) for i, text in splits.items()])
    split = read_split(shards, name, 0)
    assert (split.name, split.train_ids, split.test_ids) == expected
    with pytest.raises(JoloError, match="no split '2'; expected one of xview, split1"):
        read_split(shards, "2", 0)


def test_persons_of_one_time_range_are_held_out_together():
    ids = [
        f"day@{start}-{start + 1}#{person}" for start in range(8) for person in (0, 1, "5_6_7_8")
    ]
    entries = [ClipMetadata(clip_id, 0, "wave", "", "x=train") for clip_id in ids]
    validation_ids = read_split(FakeShards(entries), None, 0.1).validation_ids
    assert len(validation_ids) == 6 and len({i.partition("#")[0] for i in validation_ids}) == 2
