"""Lloyd's algorithm, above the back ends' runs."""

import numpy as np

from gpuclust._progress import Tick, silent
from gpuclust.backends.source import Source
from gpuclust.backends.steps.runs import Run, Status, Stopping, move_centers, start_lloyd

# A mean of equal float64 rows can miss them by about this fraction of their length.
_MEAN_ROUNDING = 2.0**-44


def lloyd(data: Source, batch: np.ndarray, stopping: Stopping, tick: Tick = silent) -> Run:
    """Iterate each start in a (starts, k, d) batch to its end."""
    run = data.run(start_lloyd, batch, stopping)
    done = 0
    while Status.RUNNING in (statuses := run.status.tolist()) or Status.STALLED in statuses:
        for start, status in enumerate(statuses):
            if status == Status.STALLED:
                centers, refilled = _step_with_refill(run, start)
                run.resume(start, centers, may_converge=not refilled)
        if Status.STALLED not in statuses:
            run.advance()
        if tick.bar is not None:
            tick(int(run.n_iter.sum()) - done)
            done = int(run.n_iter.sum())
    return run


def _step_with_refill(run: Run, start: int) -> tuple[np.ndarray, bool]:
    """Take a step in which the empty clusters take the rows that are farthest from their centres."""
    data, centers = run.data, run.centers[start]
    sums = run.stalled_sums(start).completed(centers[None])
    empty = np.flatnonzero(sums.weight[0] <= 0)
    far = run.stalled_far_rows(start, len(empty)) if len(empty) else None
    if far is None:
        return move_centers(centers[None], sums, data.space.unit_centers)[0], False
    rows, weights = data.take(far.index).astype(np.float64), data.weights_of(far.index)
    rounding = 4 * np.finfo(centers.dtype).eps if data.space.unit_centers else 0.0
    apart = np.flatnonzero(far.cost > np.square(max(_MEAN_ROUNDING, rounding) * rows).sum(axis=1))
    before = sums.weight[0].copy()
    for cluster, donor, row, weight in zip(
        empty, far.label[apart], rows[apart], weights[apart], strict=False
    ):
        sums.weight[0, cluster], sums.total[0, cluster] = weight, weight * row
        sums.weight[0, donor] -= weight
        sums.total[0, donor] -= weight * row
    # What is left of a donor that gave all its rows is rounding error.
    drained = sums.weight[0] <= _MEAN_ROUNDING * before
    sums.weight[0, drained], sums.total[0, drained] = 0, 0
    return move_centers(centers[None], sums, data.space.unit_centers)[0], len(apart) > 0
