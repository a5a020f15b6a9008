"""Choosing k from scores: the vote, each index's pick, and the order in which a block search tries values."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from gpuclust.algorithms.indices.formulas import INDICES
from gpuclust.algorithms.kmeans.seeding import ward_tree

VOTERS = ("davies_bouldin", "silhouette", "calinski_harabasz")
ALWAYS_TRIED = 15
"""A block search tries every k up to this."""
WIDENING = 1.25
"""Beyond that, each block ends at this multiple of its start."""
PEAKS = 2
"""How many peaks of the deciding score are looked into."""
LEAST_HEIGHT = 0.4
"""A peak lower than this share of the way from the worst score to the best is not."""
NEIGHBOURS = 2
"""Every k this near to the best is tried."""

Scores = Mapping[str, np.ndarray]
"""Equal-length columns in the order of the column "k". NaN marks a k at which the indices are undefined."""


def rule_of_thumb(n_rows: int) -> int:
    """Return √(n/2), rounded."""
    return round(math.sqrt(n_rows / 2))


def upper_limit(n_rows: int) -> int:
    """Return the greatest k of a block search. Past n / 2, lone rows make any data look tightly clustered."""
    return min(max(ALWAYS_TRIED, rule_of_thumb(n_rows)), max(n_rows // 2, 2))


def rescaled(values: np.ndarray) -> np.ndarray:
    """Map the least value to 0 and the greatest to 1. +inf leaves the others at 0, and NaN stays."""
    finite = values[np.isfinite(values)]
    if np.isposinf(values).any() or not len(finite) or finite.min() == finite.max():
        return np.where(np.isnan(values), np.nan, np.isposinf(values))
    return np.maximum((values - finite.min()) / (finite.max() - finite.min()), 0)


def bend(ks: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return how far a falling or rising curve sags from its chord, towards where it ends."""
    known = np.flatnonzero(np.isfinite(values))
    if len(known) < 2:
        return np.where(np.isnan(values), np.nan, 0.0)
    ends = known[[0, -1]]
    return (values - np.interp(ks, ks[ends], values[ends])) * np.sign(np.diff(values[ends]))


def vote(scores: Scores) -> np.ndarray:
    """Return the sum of the rescaled voters, plus its lead over every greater k.

    Unions of well-separated clusters score almost as well as the clusters themselves, most of all when some
    are small. What marks the true k is that one more has to cut a cluster in two.
    """
    total = np.sum([rescaled(merit(scores, voter)) for voter in VOTERS], axis=0)
    defined = np.flatnonzero(~np.isnan(total))
    best_from_here = np.maximum.accumulate(total[defined][::-1])[::-1]
    total[defined[:-1]] -= np.diff(best_from_here) / np.diff(scores["k"][defined])
    return total


def merit(scores: Scores, name: str) -> np.ndarray:
    """Return a column, or the vote, turned so that greater is better. Other columns have an elbow."""
    if name == "vote":
        return vote(scores)
    best = INDICES[name].best if name in INDICES else "elbow"
    if best == "elbow":
        return bend(scores["k"], scores[name])
    return scores[name] if best == "max" else -scores[name]


def pick(scores: Scores, name: str) -> int:
    """Return the k that a column prefers, the least on a tie, or 1 if it is undefined throughout."""
    merits = merit(scores, name)
    defined = ~np.isnan(merits)
    return int(scores["k"][defined][merits[defined].argmax()]) if defined.any() else 1


def block_search(upper: int, decider: str, table: Callable[[], Scores]) -> Iterator[int]:
    """Yield the values of k to try, from 2 to `upper`. Each must be in the `table` before the next is drawn.

    The first round tries the ends of blocks that widen with k, and does not stop at an optimum. Then the
    blocks on both sides of each promising k are halved, again and again, until its neighbours are reached.
    """
    k = 1
    while k < upper:
        k = k + 1 if k < ALWAYS_TRIED else min(math.ceil(k * WIDENING), upper)
        yield k
    while untried := _next_round(table(), decider):
        yield from untried


def _next_round(scores: Scores, decider: str) -> list[int]:
    ks = scores["k"]
    merits = np.nan_to_num(merit(scores, decider), nan=-np.inf)
    beside = np.pad(merits, 1, constant_values=-np.inf)
    peaks = np.flatnonzero(
        (merits > beside[:-2]) & (merits >= beside[2:]) & (rescaled(merits) >= LEAST_HEIGHT)
    )
    promising = ks[peaks[np.argsort(-merits[peaks], kind="stable")[:PEAKS]]]
    if decider == "vote":
        # A sharp peak inside a block may show at the block's ends to only one of the voters.
        promising = np.append(promising, [pick(scores, voter) for voter in VOTERS])
    halved = np.isin(ks[:-1], promising) | np.isin(ks[1:], promising)
    untried = np.setdiff1d((ks[:-1] + ks[1:])[halved] // 2, ks)
    if not len(untried):
        best = pick(scores, decider)
        untried = np.setdiff1d(np.arange(best - NEIGHBOURS, best + NEIGHBOURS + 1).clip(2, ks[-1]), ks)
    return untried.tolist()


def ward_pick(rows: np.ndarray, allowed: np.ndarray) -> int:
    """Return the allowed k that lies in the largest gap between the successive merge heights of some rows."""
    # Entry k - 2 is the height of the merge that ends k clusters, less that of the merge that made them.
    gaps = -np.diff(ward_tree(rows)[::-1, 2])
    possible = allowed[(allowed >= 2) & (allowed < len(rows))]
    return int(possible[gaps[possible - 2].argmax()]) if len(possible) else int(allowed[0])
