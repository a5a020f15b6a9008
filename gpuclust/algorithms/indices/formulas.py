"""The formula of every validity index, and the one table that describes them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Literal

import numpy as np

from gpuclust.algorithms.indices.dbcv import dbcv
from gpuclust.algorithms.indices.partitions import Memberships, Need, Pairs, Partition
from gpuclust.algorithms.kmeans.solve import OBJECTIVES
from gpuclust.host.distances import CenterGaps


def _reward(good: float, bad: float) -> float:
    """Return the ratio of an index to be maximised. 0 / 0 is its worst value."""
    return float(good) / float(bad) if bad else math.inf if good else 0.0


def _penalty(bad: float, good: float) -> float:
    """Return the ratio of an index to be minimised. 0 / 0 is its worst value."""
    return float(bad) / float(good) if good else math.inf


def dunn(pairs: Pairs) -> float:
    """Return the least distance between clusters over the greatest within one."""
    return _reward(pairs.summary.gap, pairs.summary.reach.max())


def silhouette(pairs: Pairs) -> float:
    """Return the mean silhouette."""
    return float(pairs.silhouettes.mean())


def fuzzy_silhouette(pairs: Pairs, leads: np.ndarray) -> float:
    """Return the mean silhouette, weighted by how clearly each row belongs to its cluster."""
    weights = leads[pairs.order]
    return _reward((weights * pairs.silhouettes).sum(), weights.sum())


def cs(pairs: Pairs, hard: Partition) -> float:
    """Return the clusters' mean reaches over their centres' gaps."""
    reaches = np.add.reduceat(pairs.summary.reach, pairs.sizes.cumsum() - pairs.sizes) / pairs.sizes
    return _penalty(reaches.sum(), hard.gaps.nearest.sum())


def cop(pairs: Pairs, hard: Partition) -> float:
    """Return the rows' mean distance to their centre, in units of the cluster's enclosure from outside."""
    enclosure = pairs.summary.enclosure[np.argsort(pairs.codes)]
    return float((hard.scatter.distance / enclosure).sum()) / hard.n if enclosure.all() else math.inf


def davies_bouldin(hard: Partition, rms: bool = True) -> float:
    """Return the mean of each cluster's worst ratio of scatter to distance."""
    return float(hard.gaps.ratios[int(rms)].mean())


def score_function(hard: Partition, scale: bool = True) -> float:
    """Return the double exponential of the distance between clusters less that within them."""
    offsets = np.linalg.norm(hard.centers - hard.centers.mean(axis=0), axis=1)
    lead = float((hard.sizes * offsets).sum() / (hard.n * hard.k) - hard.radii.sum())
    lead = lead / (hard.widest_range or 1.0) if scale else hard.space.length(lead)
    return -math.expm1(-math.exp(min(lead, 700.0)))


def calinski_harabasz(hard: Partition) -> float:
    """Return the ratio of the variances between and within clusters."""
    return _reward(hard.between * (hard.n - hard.k), hard.within * (hard.k - 1))


def rmsstd(hard: Partition) -> float:
    """Return the pooled standard deviation of the features within clusters."""
    return hard.space.length(math.sqrt(hard.within / (hard.data.n_features * (hard.n - hard.k))))


def r_squared(hard: Partition) -> float:
    """Return the share of the variance that lies between clusters."""
    return _reward(hard.between, hard.between + hard.within)


def sv(hard: Partition) -> float:
    """Return the centres' gaps over the clusters' outer radii."""
    return _reward(hard.gaps.nearest.sum(), hard.outer_radii.sum())


def i_index(hard: Partition) -> float:
    """Return the squared product of the gain in compactness and the widest gap between centres, over k."""
    gain = _reward(hard.scatter_about_mean.distance.sum(), hard.scatter.distance.sum())
    root = hard.space.length(gain * float(hard.gaps.farthest.max()) / hard.k)
    return root * root


def objective(hard: Partition, name: str, squared: bool = True) -> float:
    """Return one of the k-means objectives, of squared or plain distances."""
    value = float(OBJECTIVES[name](hard.scatter.square if squared else hard.scatter.distance, hard.sizes))
    return hard.space.cost(value) if squared else hard.space.length(value)


def partition_coefficient(fuzzy: Memberships) -> float:
    """Return the rows' mean sum of squared memberships."""
    return fuzzy.sums.square / fuzzy.n


def modified_partition_coefficient(fuzzy: Memberships) -> float:
    """Return the partition coefficient, stretched to run from 0 to 1."""
    return 1 - fuzzy.k * (1 - partition_coefficient(fuzzy)) / (fuzzy.k - 1)


def partition_entropy(fuzzy: Memberships) -> float:
    """Return the rows' mean entropy."""
    return fuzzy.sums.entropy / fuzzy.n + 0.0  # never −0.0


def xie_beni(fuzzy: Memberships) -> float:
    """Return the mean fuzzy error over the least squared gap between centres."""
    return _penalty(fuzzy.scatter.square.sum() / fuzzy.n, CenterGaps(fuzzy.centers).nearest.min() ** 2)


def fukuyama_sugeno(fuzzy: Memberships) -> float:
    """Return the fuzzy scatter within clusters less that between them."""
    between = fuzzy.scatter.pull * np.square(fuzzy.centers - fuzzy.mean).sum(axis=1)
    return fuzzy.data.space.cost(float(fuzzy.scatter.square.sum() - between.sum()))


@dataclass(frozen=True)
class Index:
    """One row of the table of indices."""

    name: str
    title: str
    """For people: an axis label or a heading."""
    best: Literal["min", "max", "elbow"]
    needs: Need
    formula: Callable[..., float]
    reads: tuple[str, ...]
    """The formula's arguments: "hard", "pairs", "fuzzy" or "leads"."""


_READS = {
    Need.CENTERS: ("hard",),
    Need.PAIR_MEANS: ("pairs",),
    Need.PAIR_EXTREMES: ("pairs",),
    Need.REACHABILITY: ("pairs",),
    Need.PAIR_EXTREMES | Need.CENTERS: ("pairs", "hard"),
    Need.MEMBERSHIPS: ("fuzzy",),
    Need.MEMBERSHIPS | Need.PAIR_MEANS: ("pairs", "leads"),
}
_ROWS: list[tuple[str, str, Literal["min", "max", "elbow"], Need, Callable[..., float]]] = [
    ("dunn", "Dunn", "max", Need.PAIR_EXTREMES, dunn),
    ("davies_bouldin", "Davies-Bouldin", "min", Need.CENTERS, davies_bouldin),
    ("silhouette", "Silhouette", "max", Need.PAIR_MEANS, silhouette),
    ("score_function", "Score function", "max", Need.CENTERS, score_function),
    ("calinski_harabasz", "Calinski-Harabasz", "max", Need.CENTERS, calinski_harabasz),
    ("rmsstd", "RMSSTD", "elbow", Need.CENTERS, rmsstd),
    ("r_squared", "R²", "elbow", Need.CENTERS, r_squared),
    ("cs", "CS", "min", Need.PAIR_EXTREMES | Need.CENTERS, cs),
    ("cop", "COP", "min", Need.PAIR_EXTREMES | Need.CENTERS, cop),
    ("dbcv", "DBCV", "max", Need.REACHABILITY, dbcv),
    ("sv", "SV", "max", Need.CENTERS, sv),
    ("i", "I", "max", Need.CENTERS, i_index),
    ("sse", "SSE", "elbow", Need.CENTERS, partial(objective, name="sse")),
    ("variance", "Variance", "elbow", Need.CENTERS, partial(objective, name="variance")),
    (
        "weighted_inertia",
        "Weighted inertia",
        "elbow",
        Need.CENTERS,
        partial(objective, name="weighted_inertia"),
    ),
    ("partition_coefficient", "Partition coefficient", "max", Need.MEMBERSHIPS, partition_coefficient),
    (
        "modified_partition_coefficient",
        "Modified partition coefficient",
        "max",
        Need.MEMBERSHIPS,
        modified_partition_coefficient,
    ),
    ("partition_entropy", "Partition entropy", "min", Need.MEMBERSHIPS, partition_entropy),
    ("xie_beni", "Xie-Beni", "min", Need.MEMBERSHIPS, xie_beni),
    ("fukuyama_sugeno", "Fukuyama-Sugeno", "min", Need.MEMBERSHIPS, fukuyama_sugeno),
    ("fuzzy_silhouette", "Fuzzy silhouette", "max", Need.MEMBERSHIPS | Need.PAIR_MEANS, fuzzy_silhouette),
]

INDICES: Mapping[str, Index] = MappingProxyType({row[0]: Index(*row, _READS[row[3]]) for row in _ROWS})
"""Every index by its name in `BestK`, with its title, its direction and what it has to read."""
