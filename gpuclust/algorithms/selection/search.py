"""Choosing k from scores: the vote, each index's pick, and the order in which a block search tries values."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from gpuclust.algorithms.indices.formulas import INDICES
from gpuclust.algorithms.kmeans.seeding import ward_tree

COMPACTNESS = ("davies_bouldin", "silhouette", "calinski_harabasz")
VOTERS = (*COMPACTNESS, "neighbor_agreement")
SEARCH_SCORES = {
    "objective": ("Objective", "elbow"),
    "neighbor_agreement": ("Neighbour agreement", "max"),
    "vote": ("Vote", "max"),
    "gap": ("Gap", "max"),
}
"""The title and direction of each score that is no function of one clustering, and so is not in `INDICES`."""
COMPACTNESS_POWER = 3
"""Gives the three indices of compactness the vote at a silhouette of 0.7, and almost no say at 0.3."""
DRIFT_FROM = 1 / 3
"""The drift of an index is measured from this share of the greatest k, where most k are past the true one."""
ALWAYS_TRIED = 15
"""A block search tries every k up to this."""
WIDENING = 1.25
"""Beyond that, each block ends at this multiple of its start."""
LEAST_ROWS_A_CLUSTER = 5
"""The search goes on no further than this. Beyond it, lone rows make any data look tightly clustered."""
CLEAR_SILHOUETTE = 0.5
"""Above it, by Kaufman and Rousseeuw's scale, clusters are real, and what lies within them is detail."""
GAP_ERRORS = 3
"""The gap's lead over one cluster, in standard errors. The best of many k often leads by one or two."""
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


def first_limit(n_rows: int) -> int:
    """Return the k that a block search reaches whatever the scores."""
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


def cohesion(scores: Scores) -> np.ndarray:
    """Return the silhouette times the neighbour agreement, as a share of its greatest value."""
    product = np.maximum(scores["silhouette"], 0) * np.maximum(scores["neighbor_agreement"], 0)
    return product / (np.nanmax(product, initial=0) or 1)


def without_drift(ks: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Divide positive values by the power of k that they follow at the greatest k.

    Cutting up a cloud of d dimensions moves Calinski-Harabasz as k^(2/d - 1), which says nothing of clusters.
    """
    known = np.isfinite(values) & (values > 0)
    tail = known & (ks >= DRIFT_FROM * ks[known].max(initial=0))
    if tail.sum() < 3:
        return values
    return values / ks ** np.polyfit(np.log(ks[tail]), np.log(values[tail]), 1)[0]


def compactness(scores: Scores) -> np.ndarray:
    """Return the sum of three rescaled indices, plus its lead over every greater k.

    Unions of well-separated clusters score almost as well as the clusters themselves, most of all when some
    are small. What marks the true k is that one more has to cut a cluster in two.
    """
    ks = scores["k"]
    merits = -scores["davies_bouldin"], scores["silhouette"], without_drift(ks, scores["calinski_harabasz"])
    total = np.sum([rescaled(values) for values in merits], axis=0)
    defined = np.flatnonzero(~np.isnan(total))
    best_from_here = np.maximum.accumulate(total[defined][::-1])[::-1]
    total[defined[:-1]] -= np.diff(best_from_here) / np.diff(ks[defined])
    return total


def vote(scores: Scores) -> np.ndarray:
    """Return the cohesion, plus the compactness as far as any of the clusterings is compact.

    The compactness is sharp where clusters are tight. With many features none is, and its indices run to the
    least or the greatest k whatever the data.
    """
    weight = np.nanmax(scores["silhouette"], initial=0) ** COMPACTNESS_POWER
    return cohesion(scores) + weight * compactness(scores)


def describe(name: str) -> tuple[str, str]:
    """Return a score's title, and which of its values is best."""
    return (INDICES[name].title, INDICES[name].best) if name in INDICES else SEARCH_SCORES[name]


def merit(scores: Scores, name: str) -> np.ndarray:
    """Return a column turned so that greater is better. The vote is worked out unless it is a column."""
    if name == "vote" and name not in scores:
        return vote(scores)
    best = describe(name)[1]
    if best == "elbow":
        return bend(scores["k"], scores[name])
    return scores[name] if best == "max" else -scores[name]


def pick(scores: Scores, name: str) -> int:
    """Return the k that a column prefers, the least on a tie, or 1 if it is undefined throughout."""
    merits = merit(scores, name)
    defined = ~np.isnan(merits)
    if not defined.any():
        return 1
    ks, merits = scores["k"][defined], merits[defined]
    if name != "gap":
        return int(ks[merits.argmax()])
    error = scores["gap_error"][defined][merits.argmax()]
    if ks[0] == 1 and merits.max() <= merits[0] + GAP_ERRORS * error:
        return 1
    return int(ks[(merits >= merits.max() - error).argmax()])


def block_search(
    first: int, n_rows: int, decider: str, table: Callable[[], Scores], goes_on: Callable[[Scores], bool]
) -> Iterator[int]:
    """Yield the values of k to try on `n_rows` rows. Each must be in the `table` before the next is drawn.

    The first round tries the ends of blocks that widen with k. It stops at no optimum below `first`, and past
    that asks whether it `goes_on`. Then the blocks on both sides of each promising k are halved, again and
    again, until its neighbours are reached.
    """
    k, last = 0 if decider == "gap" else 1, n_rows // LEAST_ROWS_A_CLUSTER
    while k < first or (k < last and goes_on(table())):
        k = k + 1 if k < ALWAYS_TRIED else min(math.ceil(k * WIDENING), first if k < first else last)
        yield k
    while untried := _next_round(table(), decider):
        yield from untried


def is_improving(scores: Scores, decider: str, or_rising: bool = True) -> bool:
    """Return whether the best k lies in the last two blocks, or else the score rose over both."""
    ks, merits = scores["k"], merit(scores, decider)
    recent = np.flatnonzero(ks * WIDENING**2 <= ks[-1] + 1)[-1]
    return bool(pick(scores, decider) > ks[recent] or (or_rising and (np.diff(merits[recent:]) > 0).all()))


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
        promising = np.append(promising, [pick(scores, voter) for voter in COMPACTNESS])
    halved = np.isin(ks[:-1], promising) | np.isin(ks[1:], promising)
    untried = np.setdiff1d((ks[:-1] + ks[1:])[halved] // 2, ks)
    if not len(untried):
        best = pick(scores, decider)
        untried = np.setdiff1d(np.arange(best - NEIGHBOURS, best + NEIGHBOURS + 1).clip(*ks[[0, -1]]), ks)
    return untried.tolist()


def ward_pick(rows: np.ndarray, allowed: np.ndarray) -> int:
    """Return the allowed k that lies in the largest gap between the successive merge heights of some rows."""
    # Entry k - 2 is the height of the merge that ends k clusters, less that of the merge that made them.
    gaps = -np.diff(ward_tree(rows)[::-1, 2])
    possible = allowed[(allowed >= 2) & (allowed < rows.shape[0])]
    return int(possible[gaps[possible - 2].argmax()]) if len(possible) else int(allowed[0])
