"""Seeded generators of labelled test data, for any number of rows.

Each returns ``(X, y)`` with the rows in random order. Values lie in or near [0, 100].
"""

from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.utils import check_scalar

__all__ = [
    "make_noisy",
    "make_overlapping",
    "make_squares",
    "make_subclusters",
    "make_unbalanced",
    "make_uniform",
]

Labelled = tuple[np.ndarray, np.ndarray]

_SIDE = 100.0
_WELL_APART = 10.0
"""Standard deviations between the closest centres of clusters that do not touch."""


def make_squares(n_samples: int = 1000, *, random_state: Any = None) -> Labelled:
    """Draw five uniform squares of side 100/3, at the corners and the middle of [0, 100]².

    This is the first experiment of Castañeda Escobar (2019).

    Parameters
    ----------
    n_samples : int, default=1000
        Rows, shared equally among the squares.
    random_state : int, Generator, RandomState or None, default=None
        The seed.

    Returns
    -------
    X : ndarray of shape (n_samples, 2)
    y : ndarray of shape (n_samples,)
        The square of each row, 0 to 4.
    """
    rng = _checked_start(random_state, n_samples=n_samples)
    corners = np.array([[0, 0], [0, 2], [1, 1], [2, 0], [2, 2]], np.float64)
    y = _shuffled_labels(n_samples, np.ones(5), rng)
    X = rng.random((n_samples, 2))
    X += corners.take(y, axis=0)
    X *= _SIDE / 3
    return X, y


def make_unbalanced(
    n_samples: int = 1000,
    *,
    n_clusters: int = 5,
    n_features: int = 2,
    ratio: float = 20.0,
    random_state: Any = None,
) -> Labelled:
    """Draw separate Gaussian clusters of very different sizes.

    Parameters
    ----------
    n_samples : int, default=1000
        Rows.
    n_clusters : int, default=5
        Clusters. Their sizes fall geometrically from the first to the last.
    n_features : int, default=2
        Columns.
    ratio : float, default=20.0
        The size of the largest cluster over that of the smallest.
    random_state : int, Generator, RandomState or None, default=None
        The seed.

    Returns
    -------
    X : ndarray of shape (n_samples, n_features)
    y : ndarray of shape (n_samples,)
        The cluster of each row.
    """
    rng = _checked_start(random_state, n_samples=n_samples, n_clusters=n_clusters, n_features=n_features)
    _check_number(ratio, "ratio", 1, np.inf, "left")
    centers, gap = _spread_centers(n_clusters, n_features, rng)
    y = _shuffled_labels(n_samples, np.geomspace(ratio, 1, n_clusters), rng)
    return _gaussian_rows(centers, y, gap / _WELL_APART, rng), y


def make_overlapping(
    n_samples: int = 1000,
    *,
    n_clusters: int = 5,
    n_features: int = 2,
    separation: float = 3.5,
    random_state: Any = None,
) -> Labelled:
    """Draw Gaussian clusters of one size that run into each other.

    Parameters
    ----------
    n_samples : int, default=1000
        Rows.
    n_clusters : int, default=5
        Clusters.
    n_features : int, default=2
        Columns.
    separation : float, default=3.5
        Standard deviations between the closest two centres. From about 8 the clusters no longer touch.
    random_state : int, Generator, RandomState or None, default=None
        The seed.

    Returns
    -------
    X : ndarray of shape (n_samples, n_features)
    y : ndarray of shape (n_samples,)
        The cluster that each row was drawn from.
    """
    rng = _checked_start(random_state, n_samples=n_samples, n_clusters=n_clusters, n_features=n_features)
    _check_number(separation, "separation", 0, np.inf, "neither")
    centers, gap = _spread_centers(n_clusters, n_features, rng)
    y = _shuffled_labels(n_samples, np.ones(n_clusters), rng)
    return _gaussian_rows(centers, y, gap / separation, rng), y


def make_noisy(
    n_samples: int = 1000,
    *,
    n_clusters: int = 5,
    n_features: int = 2,
    noise: float = 0.1,
    random_state: Any = None,
) -> Labelled:
    """Draw separate Gaussian clusters of one size, over a background of uniform noise.

    Parameters
    ----------
    n_samples : int, default=1000
        Rows, the noise included.
    n_clusters : int, default=5
        Clusters.
    n_features : int, default=2
        Columns.
    noise : float, default=0.1
        The share of rows that are noise, from 0 to 1.
    random_state : int, Generator, RandomState or None, default=None
        The seed.

    Returns
    -------
    X : ndarray of shape (n_samples, n_features)
    y : ndarray of shape (n_samples,)
        The cluster of each row, or −1 for noise.
    """
    rng = _checked_start(random_state, n_samples=n_samples, n_clusters=n_clusters, n_features=n_features)
    _check_number(noise, "noise", 0, 1, "both")
    centers, gap = _spread_centers(n_clusters, n_features, rng)
    y = _shuffled_labels(n_samples, np.r_[noise, np.full(n_clusters, (1 - noise) / n_clusters)], rng) - 1
    X = _gaussian_rows(centers, y, gap / _WELL_APART, rng)
    X[y < 0] = rng.uniform(0, _SIDE, (np.count_nonzero(y < 0), n_features))
    return X, y


def make_subclusters(
    n_samples: int = 1000,
    *,
    n_clusters: int = 5,
    n_features: int = 2,
    separation: float = 6.0,
    random_state: Any = None,
) -> Labelled:
    """Draw Gaussian clusters of one size that lie in close pairs, with the pairs far apart.

    Many indices count the pairs instead of the clusters.

    Parameters
    ----------
    n_samples : int, default=1000
        Rows.
    n_clusters : int, default=5
        Clusters. Of an odd number, the last stands alone.
    n_features : int, default=2
        Columns.
    separation : float, default=6.0
        Standard deviations between the two centres of a pair.
    random_state : int, Generator, RandomState or None, default=None
        The seed.

    Returns
    -------
    X : ndarray of shape (n_samples, n_features)
    y : ndarray of shape (n_samples,)
        The cluster of each row; ``y // 2`` is its pair.
    """
    rng = _checked_start(random_state, n_samples=n_samples, n_clusters=n_clusters, n_features=n_features)
    _check_number(separation, "separation", 0, np.inf, "neither")
    middles, gap = _spread_centers((n_clusters + 1) // 2, n_features, rng)
    pair_width = gap / 4
    reach = rng.standard_normal(middles.shape)
    reach *= pair_width / 2 / np.linalg.norm(reach, axis=1, keepdims=True)
    centers = np.stack([middles - reach, middles + reach], axis=1).reshape(-1, n_features)
    y = _shuffled_labels(n_samples, np.ones(n_clusters), rng)
    return _gaussian_rows(centers, y, pair_width / separation, rng), y


def make_uniform(n_samples: int = 1000, *, n_features: int = 2, random_state: Any = None) -> Labelled:
    """Draw uniform noise, which has no clusters.

    Parameters
    ----------
    n_samples : int, default=1000
        Rows.
    n_features : int, default=2
        Columns.
    random_state : int, Generator, RandomState or None, default=None
        The seed.

    Returns
    -------
    X : ndarray of shape (n_samples, n_features)
    y : ndarray of shape (n_samples,)
        All zero.
    """
    rng = _checked_start(random_state, n_samples=n_samples, n_features=n_features)
    return rng.uniform(0, _SIDE, (n_samples, n_features)), np.zeros(n_samples, np.int64)


def _checked_start(random_state: Any, **counts: int) -> np.random.Generator:
    """Check that the counts are positive integers, and return the generator."""
    for name, count in counts.items():
        check_scalar(count, name, Integral, min_val=1)
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31, size=4)
    return np.random.default_rng(random_state)


def _check_number(value: float, name: str, low: float, high: float, closed: str) -> None:
    check_scalar(value, name, Real, min_val=low, max_val=high, include_boundaries=closed)
    if np.isnan(value):
        raise ValueError(f"{name} must be a number; got NaN.")


def _shuffled_labels(n_samples: int, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return labels in these proportions. Every positive share gets a row, if there are that many."""
    least = (shares > 0).astype(np.int64) * (n_samples >= np.count_nonzero(shares))
    above = np.maximum(n_samples * shares / shares.sum() - least, 0) + np.finfo(float).tiny
    ends = np.rint(np.cumsum(above) / above.sum() * (n_samples - least.sum())).astype(np.int64)
    y = np.repeat(np.arange(len(shares)), least + np.diff(ends, prepend=0))
    rng.shuffle(y)
    return y


def _spread_centers(count: int, n_features: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Return centres, each the farthest of some random points from those before, and their least gap."""
    candidates = rng.uniform(0.15 * _SIDE, 0.85 * _SIDE, (8 * count + 64, n_features))
    nearest = np.full(len(candidates), np.inf)
    chosen, gap = [0], _SIDE
    for _ in range(count - 1):
        np.minimum(nearest, cdist(candidates[chosen[-1:]], candidates)[0], out=nearest)
        chosen.append(int(nearest.argmax()))
        gap = float(nearest.max())
    return candidates[chosen], gap


def _gaussian_rows(centers: np.ndarray, y: np.ndarray, spread: float, rng: np.random.Generator) -> np.ndarray:
    X = rng.normal(0, spread, (len(y), centers.shape[1]))
    X += centers.take(y, axis=0)
    return X
