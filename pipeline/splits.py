"""Deterministic stratified splitting that keeps each group of clips in one subset."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence


def parse_splits(text: str) -> dict[str, str]:
    """Parse text such as "xsub=train xview=test" into a mapping from split name to subset."""
    return dict(pair.split("=") for pair in text.split())


def find_connected_components(keys: Sequence[Sequence[str]]) -> list[str]:
    """Return the smallest key in each item's component. Items with a common key are connected."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    components = DisjointSet(key for item in keys for key in item)
    for item in keys:
        for key in item[1:]:
            components.merge(item[0], key)
    names = {components[name]: name for name in map(min, components.subsets())}
    return [names[components[item[0]]] for item in keys]


def _hash_name(name: str) -> bytes:
    return hashlib.sha256(os.fsencode(name)).digest()


def _count_labels_by_group(
    groups: Sequence[str], labels: Sequence[Hashable]
) -> dict[str, Counter[Hashable]]:
    group_counts: defaultdict[str, Counter[Hashable]] = defaultdict(Counter)
    for group, label in zip(groups, labels, strict=True):
        group_counts[group][label] += 1
    return group_counts


def assign_folds(groups: Sequence[str], labels: Sequence[Hashable], fold_count: int) -> list[int]:
    """Return each item's fold.

    In order of descending size, each group joins the fold with the fewest items of its classes.
    """
    group_counts = _count_labels_by_group(groups, labels)
    fold_counts: list[Counter[Hashable]] = [Counter() for _ in range(fold_count)]
    folds = {}
    for group in sorted(group_counts, key=lambda g: (-group_counts[g].total(), _hash_name(g))):
        counts = group_counts[group]
        costs = [
            (sum(fold[k] * n for k, n in counts.items()), fold.total()) for fold in fold_counts
        ]
        folds[group] = costs.index(min(costs))
        fold_counts[folds[group]].update(counts)
    return [folds[group] for group in groups]


def select_holdout_groups(
    groups: Sequence[str], labels: Sequence[Hashable], fraction: float
) -> set[str]:
    """Return groups that contain about `fraction` of each class, and never an entire class.

    Groups are visited in the order of their names' hashes, so the result is independent of the
    machine and of the input order, and adding a clip reassigns few others.
    """
    group_counts = _count_labels_by_group(groups, labels)
    totals = Counter(labels)
    targets = {label: max(fraction * total, 1) for label, total in totals.items()}
    selected_counts: Counter[Hashable] = Counter()
    selected = set()

    def compute_gain(group: str) -> float:
        """Return the reduction in L1 distance to `targets` that selecting `group` would give."""
        counts = group_counts[group].items()
        if any(selected_counts[label] + count == totals[label] for label, count in counts):
            return -float("inf")
        deficits = ((targets[label] - selected_counts[label], count) for label, count in counts)
        return sum(abs(deficit) - abs(deficit - count) for deficit, count in deficits)

    order = sorted(group_counts, key=_hash_name)
    for group in order:
        if compute_gain(group) > 0:
            selected.add(group)
            selected_counts.update(group_counts[group])
    # If every group of a class exceeds its target, select one anyway to represent the class.
    for group in sorted(set(order) - selected, key=lambda group: (-compute_gain(group), group)):
        is_represented = any(selected_counts[label] for label in group_counts[group])
        if compute_gain(group) > -float("inf") and not is_represented:
            selected.add(group)
            selected_counts.update(group_counts[group])
    return selected
