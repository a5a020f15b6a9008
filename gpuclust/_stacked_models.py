"""Fits plain `KMeans` models to a stack of tables, with no step of Python for each table but the last."""

from typing import Any

import numpy as np

from gpuclust._center_estimator import ascending, center_masses
from gpuclust.algorithms.kmeans.solve import OBJECTIVES
from gpuclust.algorithms.many.plain import solve_stacked
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.backends.space import ROW_METRICS, working_dtype
from gpuclust.backends.steps import stacked
from gpuclust.inputs.opening import open_data
from gpuclust.kmeans import KMeans

Attributes = dict[str, Any]


def fit_stacked(
    model: KMeans, tables: list[np.ndarray], streams: list[RandomStreams], given: Any, backend: str
) -> list[Attributes | None]:
    """Return each table's fitted attributes, or None if it has a fault or needs more than the plain steps."""
    try:
        data = open_data(np.concatenate(tables), backend=backend, metric=model.metric, centers=given)
        shared = data.space.keeps_values or model.metric in ROW_METRICS
    except ValueError:
        shared = False
    if not shared or data.space.dtype != working_dtype(tables[0].dtype):
        # Halving finds the tables at fault, so that the others are fitted as they would be without them.
        halves = (slice(len(tables) // 2), slice(len(tables) // 2, None)) if len(tables) > 1 else ()
        found = [fit_stacked(model, tables[half], streams[half], given, backend) for half in halves]
        return [*found[0], *found[1]] if found else [None]

    sizes, k = np.array([len(table) for table in tables]), int(model.n_clusters)
    spans = np.column_stack([sizes.cumsum() - sizes, sizes.cumsum()])
    fits = solve_stacked(data, spans, k, model._plan_for(data), streams)
    orders = _numbering(fits.centers) if given is None else np.tile(np.arange(k), (len(tables), 1))
    centers = np.take_along_axis(fits.centers, orders[..., None], axis=1)
    labels, costs = data.run(stacked.assign, spans, centers)
    columns = {
        "cluster_centers_": centers,
        "labels_": [own[:size] for own, size in zip(labels, sizes.tolist(), strict=True)],
        "center_history_": [
            np.array(path).take(order, axis=1) for path, order in zip(fits.paths, orders, strict=True)
        ],
        "n_iter_": fits.n_iter.tolist(),
        "_center_weights": center_masses(costs, data.space),
        "inertia_": costs.cost.sum(axis=1).tolist(),
        "objective_": OBJECTIVES[model.objective](costs.cost, costs.weight).tolist(),
    }
    common = {"_summary": None, "backend_": data.backend}
    return [
        dict(zip(columns, own, strict=True), **common) if ordinary else None
        for ordinary, *own in zip(fits.ordinary & costs.weight.all(axis=1), *columns.values(), strict=True)
    ]


def _numbering(batch: np.ndarray) -> np.ndarray:
    """Return `ascending` for each table. The first feature nearly always decides."""
    orders = batch[..., 0].argsort(axis=1, kind="stable")
    gaps = np.diff(np.take_along_axis(batch[..., 0], orders, axis=1))
    for table in np.flatnonzero(~gaps.all(axis=1)):
        orders[table] = ascending(batch[table])
    return orders
