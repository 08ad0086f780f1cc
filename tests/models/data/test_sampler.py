import numpy as np

from models.data.sampler import TrainingSampler

# Of 110 clips, the first 100 train, 0 to 9 of those are held out, and every fifth has two persons.
PERSON_COUNTS = 1 + (np.arange(110) % 5 == 0)
SAMPLER = TrainingSampler(
    PERSON_COUNTS, np.arange(100), np.arange(10), 2, batch_count=10, batch_size=10, seed=0
)


def test_an_epoch_excludes_the_holdout_until_its_end_epoch():
    assert set(SAMPLER.sample_epoch(1).ravel()) == set(range(10, 100))
    assert sorted(SAMPLER.sample_epoch(2).ravel()) == list(range(100))


def test_batches_are_reproducible_and_differ_between_epochs():
    assert np.array_equal(SAMPLER.sample_epoch(2), SAMPLER.sample_epoch(2))
    first, second = ({frozenset(batch) for batch in SAMPLER.sample_epoch(e)} for e in (2, 3))
    assert first.isdisjoint(second)


def test_two_person_clips_are_spread_evenly_and_fit_the_capacity():
    assert PERSON_COUNTS[SAMPLER.sample_epoch(2)].sum(axis=1).tolist() == [12] * 10
    totals = [PERSON_COUNTS[SAMPLER.sample_epoch(epoch)].sum(axis=1).max() for epoch in range(5)]
    assert SAMPLER.compute_person_capacity(5) == max(totals) <= 13
