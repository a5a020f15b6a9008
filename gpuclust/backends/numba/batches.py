"""`absorb_batch` on compiled loops. On a thousand rows, NumPy's calls take longer than the pass."""

from operator import iadd

import numpy as np

from gpuclust.backends.dense import Block, DenseSource
from gpuclust.backends.numba.centers import center_ranges, label_rows, loop_weights, moved_sums
from gpuclust.backends.numba.jit import kernel
from gpuclust.backends.numba.labelling import Labeller
from gpuclust.backends.numba.nearest import own_square
from gpuclust.backends.steps import batches as steps
from gpuclust.backends.steps.batches import HASTE, NUDGE, Absorbed
from gpuclust.backends.weighted_means import NO_WEIGHT, WeightedMeans
from gpuclust.host.threads import fold


@kernel
def _write_probes(
    parts: np.ndarray,
    centers: np.ndarray,
    leads: np.ndarray,
    owners: np.ndarray,
    reach: float,
    apart: np.ndarray,
    probes: np.ndarray,
) -> None:
    for part, owner in enumerate(owners):
        apart[owner] |= own_square(parts, part, centers, owner) > reach
    for part, owner in enumerate(owners):
        mean, center, lead, probe, own = parts[part], centers[owner], leads[owner], probes[part], apart[owner]
        for f in range(len(mean)):
            probe[f] = mean[f] if own else center[f] + lead[f] + NUDGE * (mean[f] - center[f])


@kernel
def _add_sums(
    owners: np.ndarray,
    apart: np.ndarray,
    table: np.ndarray,
    before: tuple[np.ndarray, ...],
    after: tuple[np.ndarray, ...],
) -> float:
    """Fill `after`, of which the clusters begin as zeros, and return the shift."""
    (old_parts, old_masses, old_centers, old_weights, old_leads), shift = before, 0.0
    parts, masses, centers, weights, leads = after
    for part, owner in enumerate(owners):
        masses[part] = old_masses[part] + table[part, -1]
        weights[owner] += masses[part]
        old, mean, center, sums = old_parts[part], parts[part], centers[owner], table[part]
        added, per_mass = table[part, -1], 1 / max(masses[part], NO_WEIGHT)
        for f in range(len(mean)):
            mean[f] = old[f] + (sums[f] - added * old[f]) * per_mass
        share = masses[part] / weights[owner] if weights[owner] > 0 else 1.0
        for f in range(len(mean)):  # the first part's share is 1, so a lone one keeps its bits
            center[f] = mean[f] if share == 1 else center[f] + (mean[f] - center[f]) * share
    for cluster in range(len(centers)):
        center, old, lead, old_lead = (
            centers[cluster],
            old_centers[cluster],
            leads[cluster],
            old_leads[cluster],
        )
        weight, added = weights[cluster], weights[cluster] - old_weights[cluster]
        rate = HASTE / max(weight + (HASTE - 1) * added, NO_WEIGHT)
        for f in range(0 if apart[cluster] else len(lead)):
            move = center[f] - old[f]
            lead[f] = old_lead[f] + (weight * move - added * old_lead[f]) * rate - move
        shift += old_weights[cluster] * own_square(centers, cluster, old_centers, cluster)
    return shift


@steps.absorb_batch.on("numba")
def absorb_batch(
    data: DenseSource,
    parts: WeightedMeans,
    clusters: WeightedMeans,
    leads: np.ndarray,
    owners: np.ndarray,
    reach: float,
) -> Absorbed:
    if parts.observed is not None:
        return steps.absorb_batch.definition(data, parts, clusters, leads, owners, reach)
    apart, probes = np.zeros(len(leads), np.bool_), np.empty(parts.means.shape)
    _write_probes(parts.means, clusters.means, leads, owners, float(reach), apart, probes)
    data.kept(Labeller).keep_rounded(data, len(probes), passes=2)  # the rows are labelled next
    centers, labels = data.space.centers_from_means(probes), np.empty(data.n_rows, np.int32)

    def sums_of(span: slice) -> np.ndarray:
        block = Block(data, span)
        label_rows(block, labels[span], centers)
        return moved_sums(block.rows, len(centers), labels[span], loop_weights(block))

    sums = fold(sums_of, center_ranges(data, len(centers)), iadd)
    before = parts.means, parts.weights, clusters.means, clusters.weights, leads
    after = probes, np.empty(len(owners)), np.zeros(leads.shape), np.zeros(len(leads)), np.zeros(leads.shape)
    shift = _add_sums(owners, apart, sums, before, after)
    return Absorbed(WeightedMeans(*after[:2]), WeightedMeans(*after[2:4]), after[4], shift)
