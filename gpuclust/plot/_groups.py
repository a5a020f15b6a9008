"""Rows in named groups: their colours, samples that keep the rare ones, and matching two groupings."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from gpuclust.backends.arrays import to_host
from gpuclust.backends.index_records import grouped_by_label
from gpuclust.backends.source import Source
from gpuclust.inputs.labels import read_labels
from gpuclust.plot._style import GREY, PALETTE

OUTLIERS = -1
UNLABELLED = "unlabelled"
_RARE_ROWS = 200
"""What a small group gets of a sample, if there are not too many groups."""


@dataclass
class Groups:
    """Each row's position in `names`. The outlier group, if there is one, comes last."""

    codes: np.ndarray
    names: list[Any]
    rest: str = "outliers"
    """What the label −1 stands for."""

    @classmethod
    def numbered(cls, labels: np.ndarray, k: int) -> "Groups":
        """Return a model's `k` clusters, even those without rows, so that each keeps its colour."""
        outlying = labels == OUTLIERS
        return cls(np.where(outlying, k, labels), [*range(k), *[OUTLIERS] * bool(outlying.any())])

    @classmethod
    def named(cls, labels: Any, data: Source, what: str) -> "Groups":
        """Return the groups of any hashable labels, sorted if they can be."""
        try:
            codes = to_host(read_labels(labels, data).codes)
        except (TypeError, ValueError) as error:
            cause = str(error).replace("labels", what, 1).removesuffix(", and pass that as ignore_label.")
            raise type(error)(cause) from None
        examples = np.full(codes.max() + 1, -1)
        examples[codes] = np.arange(len(codes))
        used = np.flatnonzero(examples >= 0)
        values = labels if isinstance(labels, list | tuple) else to_host(labels).reshape(-1)
        names = [values[row] for row in examples[used]]
        order = list(range(len(names)))
        with suppress(TypeError):
            order = sorted(order, key=names.__getitem__)
        order.sort(key=lambda at: _is_outliers(names[at]))
        examples[used[order]] = np.arange(len(used))
        return cls(examples.take(codes), [names[at] for at in order])

    @cached_property
    def sizes(self) -> np.ndarray:
        """The rows in each group."""
        return np.bincount(self.codes, minlength=len(self.names))

    @property
    def k(self) -> int:
        """The number of groups, not counting the outliers."""
        return len(self.names) - _is_outliers(self.names[-1])

    @cached_property
    def colors(self) -> np.ndarray:
        """Each group's RGB."""
        colors = PALETTE.take(np.arange(len(self.names)), axis=0, mode="wrap")
        colors[self.k :] = GREY
        return colors

    def title(self, code: int) -> str:
        """Return a group's name as text."""
        return self.rest if code >= self.k else str(self.names[code])


def _is_outliers(name: Any) -> bool:
    return isinstance(name, Integral) and int(name) == OUTLIERS


def fair_sample(codes: np.ndarray, size: int, least: int = 1) -> np.ndarray:
    """Return about `size` positions, ascending: in proportion to the groups' sizes, and more of rare ones."""
    if len(codes) <= size:
        return np.arange(len(codes))
    sizes = np.bincount(codes)
    rare = np.clip(size // (2 * np.count_nonzero(sizes)), least, max(least, _RARE_ROWS))
    spare = max(size - np.minimum(sizes, rare).sum(), size // 2)
    above = np.maximum(sizes - rare, 0)
    return sample_groups(codes, rare + above * spare // max(above.sum(), 1))


def sample_groups(codes: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Return the positions, ascending, of up to ``quotas[j]`` seeded rows of each group j."""
    sizes = np.bincount(codes, minlength=len(quotas))
    quotas = np.minimum(quotas, sizes)
    group = np.repeat(np.arange(len(sizes)), quotas)
    turn = np.arange(len(group)) - (quotas.cumsum() - quotas)[group]
    # One random row from each of `quota` equal stretches of the group, so none is drawn twice.
    low, high = (edge * sizes[group] // quotas[group] for edge in (turn, turn + 1))
    within = np.random.default_rng(0).integers(low, high)
    return np.sort(grouped_by_label(codes, len(sizes))[(sizes.cumsum() - sizes)[group] + within])
