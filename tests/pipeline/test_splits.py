from collections import Counter
from itertools import product

from pipeline.splits import assign_folds, select_holdout_groups


def test_holdout_never_contains_an_entire_class():
    assert select_holdout_groups(["x", "y", "y"], ["a", "a", "b"], 0.9) == {"x"}


def test_folds_keep_groups_whole_and_balance_the_classes():
    groups, labels = [f"g{i // 2}" for i in range(36)], [i // 12 for i in range(36)]
    folds = assign_folds(groups, labels, 3)
    assert folds[::2] == folds[1::2]
    assert Counter(zip(folds, labels, strict=True)) == dict.fromkeys(product(range(3), repeat=2), 4)
