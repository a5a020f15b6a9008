"""Selecting the few least distances of each query."""

import numpy as np


def upper_bound(scores: np.ndarray, count: int, own: int | None) -> np.ndarray:
    """Return a value that `count` entries of each column do not exceed. Column j ignores row ``own + j``."""
    if own is not None:
        np.fill_diagonal(scores[own : own + scores.shape[1]], np.inf)
    # The minima of disjoint groups are different entries, and far fewer to select from.
    groups = min(len(scores), 8 * count + 8)
    minima = scores[: len(scores) - len(scores) % groups].reshape(-1, groups, scores.shape[1]).min(axis=0)
    return np.partition(minima.T, count - 1, axis=1)[:, count - 1]


def least_in_columns(table: np.ndarray, count: int, own: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's least values and their rows. Column j's row ``own + j`` becomes infinite."""
    found, asking = np.divmod(np.flatnonzero(table <= upper_bound(table, count, own)), table.shape[1])
    return least_of_lists(asking, found, table[found, asking], table.shape[1], count)


def least_of_lists(
    owners: np.ndarray, items: np.ndarray, values: np.ndarray, n_owners: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each owner's `count` least values and their items. A shorter list repeats its last entry."""
    order = np.lexsort((values, owners.astype(np.min_scalar_type(n_owners))))
    sizes = np.bincount(owners, minlength=n_owners)
    picks = order[(np.cumsum(sizes) - sizes)[:, None] + np.minimum(np.arange(count), sizes[:, None] - 1)]
    return values[picks], items[picks]
