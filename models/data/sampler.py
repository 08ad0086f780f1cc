"""The order of the training clips in each epoch."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TrainingSampler:
    """Batches depend only on the seed and the epoch, so resuming reproduces them.

    Clips with several persons are spread evenly over the batches, which bounds their person count.
    """

    person_counts: np.ndarray  # of every clip of the dataset
    train_indices: np.ndarray
    validation_indices: np.ndarray  # replaced by repeats of others before `holdout_end_epoch`
    holdout_end_epoch: int
    batch_count: int  # in an epoch, over all ranks
    batch_size: int
    seed: int

    def sample_epoch(self, epoch: int) -> np.ndarray:
        """Return the (batches, batch_size) clip indices."""
        rng, candidates = np.random.default_rng([self.seed, epoch]), self.train_indices
        if epoch < self.holdout_end_epoch:
            candidates = candidates[~np.isin(candidates, self.validation_indices)]
        indices = np.resize(rng.permutation(candidates), self.batch_count * self.batch_size)
        indices = indices[self.person_counts[indices].argsort(kind="stable")]
        return rng.permutation(indices.reshape(self.batch_size, self.batch_count).T)

    def compute_person_capacity(self, epoch_count: int) -> int:
        """Return the largest number of persons in any batch."""
        epochs = map(self.sample_epoch, range(epoch_count))
        return max(int(self.person_counts[batches].sum(axis=1).max()) for batches in epochs)
