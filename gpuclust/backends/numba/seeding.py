"""Compiled loops of greedy k-means++. Costs are summed by segments, so that a draw reads few rows."""

import numpy as np

from gpuclust.backends.numba.jit import kernel
from gpuclust.backends.numba.simd import fma, lanes, load, minimum, splat, store, total, widen
from gpuclust.backends.numba.tiles import distances_to_four

SEGMENT = 256


@kernel
def try_rows(
    trials: np.ndarray,
    tiles: np.ndarray,
    start: int,
    stop: int,
    weights: np.ndarray,
    closest: np.ndarray,
    after: np.ndarray,
    costs: np.ndarray,
) -> None:
    """For each trial row, write what `closest` would become, and its weighted sum over each segment.

    `tiles` holds segments `start` to `stop`. `weights` is padded with zeros to whole tiles, and `trials` with
    repeats to a multiple of four rows.
    """
    padded = len(weights)
    for segment in range(start, stop):
        for t in range(0, len(trials), 4):
            a = b = c = e = splat(tiles, 0)
            for first in range(segment * SEGMENT, min((segment + 1) * SEGMENT, padded), lanes(tiles)):
                at = (first - start * SEGMENT) * trials.shape[1]
                four = distances_to_four(tiles, at, trials, t, False)
                before, weight = load(closest, first), load(weights, first)
                four = (
                    minimum(four[0], before),
                    minimum(four[1], before),
                    minimum(four[2], before),
                    minimum(four[3], before),
                )
                for j in range(4):
                    store(after, (t + j) * padded + first, four[j])
                a, b, c, e = (
                    fma(four[0], weight, a),
                    fma(four[1], weight, b),
                    fma(four[2], weight, c),
                    fma(four[3], weight, e),
                )
            for j, summed in enumerate((a, b, c, e)):
                costs[t + j, segment] = total(widen(summed))


@kernel
def accept_and_draw(
    weights: np.ndarray,
    trials: np.ndarray,
    closest: np.ndarray,
    after: np.ndarray,
    costs: np.ndarray,
    uniforms: np.ndarray,
) -> int:
    """Return the best trial row and make its distances the `closest`. Then draw the next `trials`."""
    best, least = 0, np.inf
    for t in range(len(trials)):
        summed = 0.0
        for cost in costs[t]:
            summed += cost
        if summed < least:
            best, least = t, summed
    accepted = trials[best]
    for first in range(0, len(weights), lanes(weights)):
        store(closest, first, load(after, best * len(weights) + first))
    for t in range(len(trials)):
        target, segment = uniforms[min(t, len(uniforms) - 1)] * least, 0
        # Rounding can carry the target past the end: the last segment and row with a cost then take it.
        passed = before = 0.0
        for candidate, cost in enumerate(costs[best]):
            if cost > 0 and passed <= target:
                segment, before = candidate, passed
            passed += cost
        trials[t] = 0
        for row in range(segment * SEGMENT, min((segment + 1) * SEGMENT, len(weights))):
            cost = np.float64(closest[row]) * weights[row]
            if cost > 0 and before <= target:
                trials[t] = row
            before += cost
    return accepted
