"""The steps of DBCV on a GPU: the host code of ``reachability.cu``."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime
from gpuclust.backends.cuda.distances import METRICS
from gpuclust.backends.cuda.runtime import FLOATS, Kernel, ceil_div
from gpuclust.backends.cuda.shapes import SIZES, THREADS, lanes_for
from gpuclust.backends.cuda.slices import sliced_launches
from gpuclust.backends.cuda.source import DeviceSource
from gpuclust.backends.steps import reachability as steps

INNER_CLOSENESS = Kernel("reachability.cu", "inner_closeness", FLOATS, METRICS)
OUTER_REACH = Kernel("reachability.cu", "outer_reach", FLOATS, METRICS)
OFFER_EDGES = Kernel("reachability.cu", "offer_edges", FLOATS, METRICS)
CHOOSE_ROWS = Kernel("reachability.cu", "choose_rows", FLOATS)


def _sorted_rows(data: DeviceSource, order: np.ndarray, ends: np.ndarray) -> dict[str, Any]:
    labels = runtime.upload(np.repeat(np.arange(len(ends), dtype=np.int32), np.diff(ends, prepend=0)))
    return {"rows": data.gather(order), "labels": labels, "n": len(order), "d": data.n_features}


def _sweep(data: DeviceSource, launch: Callable[..., None], others: int, **arguments: Any) -> np.ndarray:
    """Launch a kernel in which each block meets up to `others` rows, and return its `out`."""
    n_blocks, work = ceil_div(arguments["n"], SIZES.REACH_ROWS), SIZES.REACH_ROWS * (2 * data.n_features + 80)
    for grid, part in sliced_launches(data, n_blocks, others, work, SIZES.REACH_ROWS):
        launch(grid, THREADS, **arguments, **part)
    return runtime.download(arguments["out"])


@steps.inner_closeness.on("cuda")
def inner_closeness(
    data: DeviceSource, order: np.ndarray, ends: np.ndarray, manhattan: bool, power: float
) -> np.ndarray:
    bounds, out = np.append(0, ends), runtime.empty((2, len(order)), np.float64)
    inputs = _sorted_rows(data, order, ends) | {"bounds": runtime.upload(bounds, np.int64), "power": power}
    launch = INNER_CLOSENESS[data.space.dtype, METRICS[manhattan]]
    # A block meets the clusters at both its ends, and those between.
    others = min(len(order), 2 * int(np.diff(bounds).max()) + SIZES.REACH_ROWS)
    return _sweep(data, launch, others, **inputs, out=out)


@steps.outer_reach.on("cuda")
def outer_reach(
    data: DeviceSource, order: np.ndarray, ends: np.ndarray, manhattan: bool, core: np.ndarray
) -> np.ndarray:
    inputs = _sorted_rows(data, order, ends) | {"core": runtime.upload(core, data.space.dtype)}
    launch = OUTER_REACH[data.space.dtype, METRICS[manhattan]]
    return _sweep(data, launch, len(order), **inputs, out=runtime.empty(len(order), np.float64))


@steps.spanning_trees.on("cuda")
def spanning_trees(
    data: DeviceSource, order: np.ndarray, ends: np.ndarray, manhattan: bool, core: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    n, dtype, bounds, lanes = (
        len(order),
        data.space.dtype,
        np.append(0, ends),
        lanes_for(ceil_div(data.n_features, 4)),
    )
    roots, weight, chosen = bounds[:-1], np.full(n, np.inf, dtype), np.zeros(n, np.uint64)
    weight[roots], chosen[roots] = 0, ~roots.astype(np.uint64)
    state = _sorted_rows(data, order, ends) | {"bounds": runtime.upload(bounds, np.int64)}
    edges = {
        "rows": state.pop("rows"),
        "d": state.pop("d"),
        "core": runtime.upload(core, dtype),
        "lanes": lanes,
    }
    edges["parent"] = runtime.upload(np.full(n, -1, np.int64))
    state |= {"weight": runtime.upload(weight), "joined": runtime.zeros(n, np.bool_)}
    state |= {"chosen": runtime.upload(chosen), "lightest": runtime.zeros(n, np.uint64)}
    # At each step, the first row of the clusters that still have rows to join.
    tops = bounds[np.searchsorted(np.diff(bounds), np.arange(1, n - roots[-1]), side="right")]
    steps_per_wait = max(1, int(data.work_per_wait / (n * 100 * (data.n_features + 8))))
    for step, top in enumerate(tops.tolist()):
        state |= {"top": top, "step": step}
        OFFER_EDGES[dtype, METRICS[manhattan]](
            ceil_div((n - top) * lanes, THREADS), THREADS, **state, **edges
        )
        CHOOSE_ROWS[dtype](ceil_div(n - top, THREADS), THREADS, **state)
        if (step + 1) % steps_per_wait == 0:
            runtime.wait()
    return runtime.download(state["weight"]).astype(np.float64), runtime.download(edges["parent"])
