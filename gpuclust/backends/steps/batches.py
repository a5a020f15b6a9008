"""The step of `partial_fit` between reviews: a batch's rows join the parts of the clusters.

A mean of all rows so far moves ever more slowly, and would hold the borders where the early batches put them.
So rows go to the nearest probe, which `leads` its centre: it is a mean that favours recent rows. The centres
are then the probes' long-run average, as in Polyak and Juditsky's averaging (1992).
"""

from typing import NamedTuple

import numpy as np

from gpuclust.backends.source import Source
from gpuclust.backends.step import Composite
from gpuclust.backends.steps.centers import center_sums
from gpuclust.backends.weighted_means import NO_WEIGHT, WeightedMeans
from gpuclust.host.screen import squared_norms

NUDGE = 1 / 32
"""Too little to move a cluster's borders, and enough to survive rounding."""
HASTE = 8
"""A probe follows about the last eighth of its cluster's weight. Fewer rows would make it too noisy."""


class Absorbed(NamedTuple):
    """Working values after a batch."""

    parts: WeightedMeans
    clusters: WeightedMeans
    leads: np.ndarray
    shift: float
    """What the centres' moves add to the SSE of the old rows."""


@Composite
def absorb_batch(
    data: Source,
    parts: WeightedMeans,
    clusters: WeightedMeans,
    leads: np.ndarray,
    owners: np.ndarray,
    reach: float,
) -> Absorbed:
    """Add each row to a part. A cluster with a part beyond the squared distance `reach` is several groups.

    The parts of such a cluster are their own probes. Other parts are only nudged from their cluster's probe,
    so they share its rows and take no others.
    """
    centers = clusters.means.take(owners, 0)
    offsets = parts.means - centers
    apart = np.bincount(owners, squared_norms(offsets) > reach, len(leads))[:, None] > 0
    probes = np.where(apart.take(owners, 0), parts.means, centers + leads.take(owners, 0) + NUDGE * offsets)
    parts = parts.plus(data.run(center_sums, data.space.centers_from_means(probes)[None]))
    after = parts.pooled(owners, len(leads))
    moves, weight = after.means - clusters.means, after.weights[:, None]
    new = weight - clusters.weights[:, None]
    # The new rows' offsets from the old centre sum to `weight` times its move.
    pulled = (weight * moves - new * leads) * (HASTE / np.maximum(weight + (HASTE - 1) * new, NO_WEIGHT))
    shift = float((clusters.weights * squared_norms(moves)).sum())
    return Absorbed(parts, after, np.where(apart, 0, leads + pulled - moves), shift)
