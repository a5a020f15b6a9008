"""k-means on rows that arrive in batches. A centre is the weighted mean of all that it has been given.

A mean cannot be split, so some clusters are kept in several parts. Most batches only add their rows to the
parts. Now and then, and whenever batches fit worse than usual, comes a review: the batch is clustered by
itself, its pieces and the old parts are merged down by Ward's criterion, and a part that has come to save
more than the cheapest merge costs takes the number that this merge frees.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gpuclust.algorithms.kmeans.budget import ROWS_A_CLUSTER
from gpuclust.algorithms.kmeans.clusters import Clusters
from gpuclust.algorithms.kmeans.sampling import search_sample
from gpuclust.algorithms.kmeans.split_merge import Splits, merge, merge_costs, split
from gpuclust.algorithms.kmeans.warm_starts import warm_start
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.source import Source
from gpuclust.backends.space import Space
from gpuclust.backends.steps.batches import absorb_batch
from gpuclust.backends.steps.centers import center_sums, label_rows
from gpuclust.backends.weighted_means import WeightedMeans
from gpuclust.host.blas import serial_blas
from gpuclust.host.screen import paired_squares, squared_norms

_GROWTH = 3.0
"""A review comes once the weight has grown by this factor, so reviews take ever less of the time."""
_DEVIATIONS = 4
"""A row's squared error varies by about its mean, so that of n rows is seldom 4 √n means above its due."""
_DISTINCT = 4
"""A part this many mean squared errors from its centre is apart. The halves of a segment reach 3 / 4."""


@dataclass(frozen=True)
class Schedule:
    """When to review. Errors are kept as their roots, in the user's units, which no scale makes overflow."""

    batches: int = 0
    rows: int = 0
    error: float = 0.0
    """What a unit of weight usually adds to the SSE."""
    surplus: float = 0.0
    """What the latest batches have added beyond that (a CUSUM)."""
    cheapest_merge: float = 0.0
    reviewed_weight: float = 0.0


@dataclass(frozen=True)
class Summary:
    """Clusters and their parts, oldest first, in the user's units. A number stays with its oldest part."""

    clusters: WeightedMeans
    parts: WeightedMeans
    owners: np.ndarray
    schedule: Schedule
    leads: np.ndarray | None = None
    """How far each cluster's recent rows lie from its mean (see `absorb_batch`), once that is known."""

    @classmethod
    def of(cls, clusters: WeightedMeans) -> "Summary":
        """Return the summary in which each cluster is one part."""
        return cls(clusters, clusters, np.arange(len(clusters.weights)), Schedule())


@dataclass
class Learned:
    """What a batch has changed."""

    summary: Summary
    clusters: WeightedMeans
    """In working values."""
    regrouped: np.ndarray
    """Which clusters gained or lost old rows, other than by the batch's own."""


def first_effort(n_rows: int, k: int) -> float:
    """Return the share of `effort` for the first batch. A long search of few rows fits their noise."""
    return min(max(n_rows / (ROWS_A_CLUSTER * k), 1 / 4), 1)


def learn(
    data: Source,
    summary: Summary,
    k: int,
    streams: Callable[[], RandomStreams],
    error_of: Callable[[WeightedMeans], float],
) -> Learned:
    """Add a batch. `error_of` returns its SSE about some clusters; it is last called with the final ones."""
    space, owners, schedule = data.space, summary.owners, summary.schedule
    old, weight = summary.parts.to_working(space), data.n_rows if data.weights is None else data.weights.sum()
    unit = space.scale / math.sqrt(space.weight_unit)
    roots = schedule.error * space.scale, schedule.surplus * unit, schedule.cheapest_merge * unit
    usual, surplus, cheapest = [min(root, 1e150) ** 2 for root in roots]
    before, regrouped = summary.clusters.to_working(space), np.zeros(k, bool)
    leads = np.zeros(before.means.shape) if summary.leads is None else _scaled(summary.leads, space.scale)
    total, alarm = float(before.weights.sum() + weight), not cheapest
    if not alarm:
        parts, clusters, leads, shift = data.run(absorb_batch, old, before, leads, owners, _DISTINCT * usual)
        error = error_of(clusters)
        surplus = max(surplus + error + shift - usual * weight * (1 + 1 / math.sqrt(data.n_rows)), 0)
        # No swap can pay before the surplus nears the cost of a merge.
        alarm = surplus > max(_DEVIATIONS * usual * weight / math.sqrt(data.n_rows), cheapest / 2)
    if alarm or total * space.weight_unit >= _GROWTH * schedule.reviewed_weight:
        with serial_blas():
            pieces = _pieces(data, before, streams(), thorough=bool(alarm and old.weights.any()))
            parts, owners, regrouped = _reduced(data, old, owners, pieces, k)
            owners, cheapest = _swapped(data, parts, owners, k, regrouped)
        clusters, surplus, leads = parts.pooled(owners, k), 0.0, np.zeros_like(leads)
        error, schedule = error_of(clusters), replace(schedule, reviewed_weight=total * space.weight_unit)
    usual += (error / weight - usual) * (weight / total if usual else 1)
    errors = math.sqrt(usual) / space.scale, math.sqrt(surplus) / unit, math.sqrt(cheapest) / unit
    schedule = Schedule(schedule.batches + 1, schedule.rows + data.n_rows, *errors, schedule.reviewed_weight)
    summary = Summary(
        clusters.to_user(space), parts.to_user(space), owners, schedule, _scaled(leads, 1 / space.scale)
    )
    return Learned(summary, clusters, regrouped)


def _scaled(values: np.ndarray, factor: float) -> np.ndarray:
    return values if factor == 1 else values * factor


def _spare_parts(k: int) -> int:
    return 4 + k // 4


def _as_clusters(points: WeightedMeans, space: Space) -> Clusters:
    """Return working means as the search's clusters. A place resists merging as an average one does."""
    weights = np.where(points.weights > 0, points.weights, points.weights.mean())
    resultant = weights * np.sqrt(squared_norms(points.means)) if space.unit_centers else None
    return Clusters(space.centers_from_means(points.means), weights, None, 0.0, resultant=resultant)


def _pieces(data: Source, clusters: WeightedMeans, streams: RandomStreams, thorough: bool) -> WeightedMeans:
    """Cluster the batch by itself, finely enough to set one new cluster apart or, if `thorough`, many."""
    start, k = data.space.centers_from_means(clusters.means), len(clusters.weights)
    reached = data.run(center_sums, start[None])
    start = data.space.centers_from_means(WeightedMeans.at(start).plus(reached).means[reached.weight[0] > 0])
    count = min(k + _spare_parts(k), data.n_rows)
    sample = search_sample(data, count, streams)
    if thorough:
        centers = warm_start(sample, count, {len(start): start}, streams.rng("pieces"))
    else:
        splits = Splits.of(sample, found := Clusters.around(sample, start))
        best = np.argsort(-splits.gain, kind="stable")[: _spare_parts(k)]
        centers = split(sample, found, splits, best[splits.gain[best] > 0]).centers
    pieces = WeightedMeans.at(centers).plus(data.run(center_sums, centers[None]))
    return pieces[pieces.weights > 0]


def _reduced(
    data: Source, old: WeightedMeans, owners: np.ndarray, pieces: WeightedMeans, k: int
) -> tuple[WeightedMeans, np.ndarray, np.ndarray]:
    """Return parts made of the old ones and the pieces, their owners, and which clusters traded old rows."""
    among = data.wrap_working_rows(data.space.centers_from_means(pieces.means))
    nearest = among.to_host(among.run(label_rows, data.space.centers_from_means(old.means)))
    # The most surprising pieces are on probation: too light to last by merit, they get until the next review.
    order = np.argsort(pieces.weights * paired_squares(pieces.means, old.means[nearest]), kind="stable")
    points, owners = old.joined(pieces[order]), np.append(owners, owners[nearest[order]])
    most = k + _spare_parts(k)
    if len(owners) <= most:
        return points, owners, np.zeros(k, bool)
    protected = min(_spare_parts(k) // 2, len(order))
    merged = merge(data, _as_clusters(points, data.space), most, protected).renumbered
    assert merged is not None
    oldest = np.unique(merged[:, 0], return_index=True)[1]
    groups, oldest = oldest.argsort().argsort()[merged[:, 0]], np.sort(oldest)
    before, after = owners[: len(old.weights)], owners[oldest][groups[: len(old.weights)]]
    traded = np.isin(np.arange(k), np.append(before, after)[np.tile(before != after, 2)])
    return points.pooled(groups, most), owners[oldest], traded


def _swapped(
    data: Source, parts: WeightedMeans, owners: np.ndarray, k: int, changed: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return better owners, and the cost of the cheapest merge. Mark the clusters that have `changed`."""
    owners = owners.copy()
    for turn in range(len(owners) + 1):
        clusters, (numbers, oldest) = parts.pooled(owners, k), np.unique(owners, return_index=True)
        whole = clusters.weights[owners]
        share = whole / np.maximum(whole - parts.weights, 1e-9 * whole + 1e-300)
        gains = parts.weights * share * paired_squares(parts.means, clusters.means[owners])
        gains[oldest] = -1
        best = int(gains.argmax())
        home = owners[best]
        if len(numbers) < k:  # all of some cluster's parts were merged into others
            owners[best] = np.setdiff1d(np.arange(k), numbers)[0]
            changed[[home, owners[best]]] = True
            continue
        trial = np.where(np.arange(len(owners)) == best, k, owners) if gains[best] > 0 else owners
        groups = parts.pooled(trial, trial.max() + 1)
        if len(groups.weights) == 1:
            return owners, math.inf
        partners, costs = merge_costs(data, _as_clusters(groups, data.space))
        one, rank = divmod(int(costs.argmin()), costs.shape[1])
        kept, freed = sorted((one, int(partners[one, rank])), key=lambda j: (j == k, -groups.weights[j], j))
        if gains[best] <= 0 or (kept, freed) == (home, k) or turn == len(owners):
            break
        owners[owners == freed], owners[best] = kept, kept if freed == k else freed
        changed[[home, kept, owners[best]]] = True
    return owners, float(costs[:k][partners[:k] < k].min(initial=math.inf))
