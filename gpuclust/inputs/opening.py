"""Checks a table's values once, and hands it to a back end."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuclust.backends.arrays import place_of, to_host, uploaded_if
from gpuclust.backends.protocol import Data
from gpuclust.backends.records import Extent
from gpuclust.backends.space import Space, working_dtype
from gpuclust.backends.switch import choose_backend, data_class, requested_backend
from gpuclust.inputs.limits import MAX_CENTER_VALUES
from gpuclust.inputs.tables import TRANSPOSE_HINT, Table, read_table

_LEAST_ROW = {4: 2.0**-24, 8: 2.0**-440}
"""By a dtype's size: between smaller working rows, squared distances underflow."""


def open_data(
    X: Any,
    *,
    backend: str,
    metric: str = "euclidean",
    sample_weight: Any = None,
    n_clusters: int = 1,
    centers: np.ndarray | None = None,
    fitted: str | None = None,
    dtype: Any = None,
    all_pairs: str | None = None,
) -> Data:
    """Return `X`, or a `Table`, as checked rows on a back end.

    `n_clusters` sizes the work. The working space also covers `centers`, given in the user's units. `fitted`
    is a model's ``backend_``. `dtype` overrides the working dtype. `all_pairs` names a caller that compares
    all pairs of rows, which Dask arrays cannot serve.
    """
    if all_pairs:
        refuse_partitioned(X, all_pairs)
    table = read_table(X)
    n_rows, n_features = table.values.shape
    weights, weight_unit = read_weights(sample_weight, n_rows)
    work = float(n_rows) * n_features * (n_rows if all_pairs else n_clusters)
    data = _place(table, backend, n_rows, work, table.place == "device", fitted)
    extent = _scan(data, table, metric)
    if centers is not None:
        extent = extent.merge(Extent(centers.min(axis=0), centers.max(axis=0)))
    working = np.dtype(dtype or working_dtype(table.values.dtype))
    return data.prepare(_space_of([table], extent, working, metric, weight_unit), weights)


def nearest_labels(table: Table, centers: np.ndarray, **options: Any) -> Any:
    """Return the number of each row's nearest centre. `options` are those of `open_data`."""
    dtype = working_dtype(table.values.dtype)
    if (
        table.place == "host"
        and options["metric"] == "euclidean"
        and not options["dtype"]
        and dtype == centers.dtype
    ):
        space = Space.covering(
            centers.min(axis=0).astype(float), centers.max(axis=0).astype(float), dtype, "euclidean"
        )
        data = _place(
            table,
            options["backend"],
            len(table.values),
            table.values.size * len(centers),
            False,
            options["fitted"],
        )
        if (
            space.keeps_values
            and (labels := data.labels_unscanned(space, space.centers_to_working(centers))) is not None
        ):
            return labels
    data = open_data(table, centers=centers, **options)
    return deliver(data, data.labels(data.space.centers_to_working(centers)))


def open_pair(
    X: Any, Y: Any, *, backend: str, metric: str, y_name: str = "Y", fitted: str | None = None
) -> tuple[Data, Data]:
    """Return two tables on one back end and in one working space. Neither may be a Dask array."""
    tables = read_table(X), read_table(Y, y_name)
    (n_left, n_features), (n_right, other_features) = (table.values.shape for table in tables)
    if n_features != other_features:
        raise ValueError(f"X has {n_features} features, but {y_name} has {other_features}.")
    tables[1].check_column_order(tables[0].columns, "X")
    on_device = any(table.place == "device" for table in tables)
    work = float(n_left) * n_right * n_features
    left, right = (_place(table, backend, max(n_left, n_right), work, on_device, fitted) for table in tables)
    extent = _scan(left, tables[0], metric).merge(_scan(right, tables[1], metric))
    dtype = np.result_type(*(working_dtype(table.values.dtype) for table in tables))
    space = _space_of(tables, extent, dtype, metric)
    return left.prepare(space), right.prepare(space)


def deliver(data: Data, per_row: Any) -> Any:
    """Return a per-row result where the user's rows live, even if a CPU back end made it."""
    return uploaded_if(data.came_from_device, per_row)


def refuse_partitioned(X: Any, caller: str) -> None:
    """Raise if `X` is a Dask array, as `caller` would have to gather it."""
    if (X.place if isinstance(X, Table) else place_of(X)) == "dask":
        raise TypeError(
            f"{caller} compares all pairs of rows, so it cannot work on a Dask array. "
            "Pass X.compute() if that fits in memory, or a sample such as X[::100].compute()."
        )


def check_cluster_count(table: Table, n_clusters: int) -> None:
    """Raise if the table's shape cannot give that many clusters, or is plainly the wrong way round."""
    (n_rows, n_features), n_clusters = table.values.shape, int(n_clusters)
    if n_clusters > n_rows:
        hint = f" {TRANSPOSE_HINT}" if n_features > n_rows else ""
        raise ValueError(f"n_samples={n_rows} should be >= n_clusters={n_clusters}.{hint}")
    if n_features >= (100 * n_rows if n_rows == n_clusters > 1 else 100_000 if n_rows <= 4 else math.inf):
        raise ValueError(f"X has only {n_rows} rows, of {n_features:,} features. {TRANSPOSE_HINT}")
    if n_clusters * n_features > MAX_CENTER_VALUES:
        raise ValueError(
            f"n_clusters={n_clusters:,} times {n_features:,} features exceeds {MAX_CENTER_VALUES:,}."
        )


def read_weights(sample_weight: Any, n_rows: int) -> tuple[np.ndarray | None, float]:
    """Return float64 weights of moderate size, and the power of two that they were divided by."""
    if sample_weight is None:
        return None, 1.0
    try:
        if np.ma.is_masked(sample_weight) or (given := to_host(sample_weight)).dtype.kind in "cmM":
            raise ValueError
        weights = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        raise ValueError("sample_weight must hold real numbers, with none missing.") from None
    if weights.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(n_rows,)}: one weight a row.")
    weights = np.ascontiguousarray(np.broadcast_to(weights, n_rows))
    largest = weights.max()
    if not (weights.min() >= 0 and np.isfinite(largest)):
        row = int((np.isfinite(weights) & (weights >= 0)).argmin())
        raise ValueError(f"sample_weight must be finite and not negative; row {row} has {weights[row]}.")
    if largest == 0:
        raise ValueError("sample_weight must contain at least one non-zero number; all weights are zero.")
    if 2.0**-8 <= largest <= 2.0**8:
        return weights, 1.0
    unit = 2.0 ** (math.frexp(largest)[1] - 1)
    return weights / unit, unit


def _place(table: Table, backend: str, n_rows: int, work: float, on_device: bool, fitted: str | None) -> Data:
    if table.place == "dask":
        from gpuclust.backends.dask.data import DaskData

        return DaskData(table.values, requested_backend(backend))
    name = choose_backend(backend, n_rows, work, on_device, fitted)
    download = table.place == "device" and name != "cuda"
    data = data_class(name)(to_host(table.values) if download else table.values, may_copy=table.may_copy)
    data.came_from_device = table.place == "device"
    return data


def _space_of(
    tables: Sequence[Table], extent: Extent, dtype: np.dtype, metric: str, weight_unit: float = 1.0
) -> Space:
    """Return a space in which huge values, such as a fill value, leave other rows their distances."""
    space = Space.covering(extent.low, extent.high, dtype, metric, weight_unit)
    for table in tables if space.scale < 1 else ():
        step = 1 + max(table.values.shape[0] >> 12, table.values.size >> 20)
        rows = replace(space, dtype=np.dtype(float)).centers_to_working(to_host(table.values[::step]))
        sizes = np.abs(rows).max(axis=1)
        least = sizes[sizes > 0].min(initial=np.inf)
        if least < _LEAST_ROW[dtype.itemsize]:
            if dtype == np.float32:
                return Space.covering(extent.low, extent.high, np.dtype(float), metric, weight_unit)
            raise ValueError(
                f"Values as large as {max(-extent.low.min(), extent.high.max()):.3g} leave no precision for "
                f"the distances between rows of {table.name} as small as {space.length(least):.3g}. "
                "If the large ones stand for missing data, drop their rows."
            )
    return space


def _scan(data: Data, table: Table, metric: str) -> Extent:
    extent = data.scan(metric)
    if extent.bad_cell:
        row, column = extent.bad_cell
        value = float(to_host(table.values[row : row + 1])[0, column])
        raise table.cell_error(row, column, "NaN" if math.isnan(value) else "infinity")
    if extent.flat_row is not None:
        fault = "all zeros, so it has no direction" if metric == "cosine" else "constant, so it has no shape"
        raise ValueError(
            f"In {table.name}, row {extent.flat_row} is {fault} under metric={metric!r}. Drop such rows."
        )
    return extent
