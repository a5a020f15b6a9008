"""Checks a table's values once, and hands it to a back end."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from gpuclust.backends.arrays import place_of, to_host, uploaded_if
from gpuclust.backends.gapped import GappedSource, column_sums, scan_gaps
from gpuclust.backends.records import Extent
from gpuclust.backends.source import Source
from gpuclust.backends.space import ROW_METRICS, TINY, Space, working_dtype
from gpuclust.backends.sparse_pairs import SparseSource
from gpuclust.backends.steps.scan import extent_of, scan, smallest_row
from gpuclust.backends.switch import choose_backend, executor_of, requested_backend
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
    to_fit: bool = False,
) -> Source:
    """Return `X`, or a `Table`, as checked rows on a back end.

    `n_clusters` and `to_fit` size the work. The working space also covers `centers`, given in the user's
    units. `fitted` is a model's ``backend_``. `dtype` overrides the working dtype. `all_pairs` names a caller
    that compares all pairs of rows, which Dask arrays cannot serve.
    """
    if all_pairs:
        refuse_partitioned(X, all_pairs)
    table = read_table(X)
    weights, weight_unit = read_weights(sample_weight, table.values.shape[0])
    data = place_rows(table, backend, table.values.shape[0] if all_pairs else n_clusters, fitted, to_fit)
    return _prepared(data, checked_space([(data, table)], metric, centers, dtype, weight_unit), weights)


def _prepared(data: Source, space: Space, weights: np.ndarray | None = None) -> Source:
    """Return scanned rows ready for any step, with no weight on those that have nothing to compare."""
    if len(void := data.void):
        weights = np.ones(data.n_rows) if weights is None else weights.copy()
        weights[void] = 0
    data.prepare(space, weights)
    if space.gapped and place_of(data.values) != "dask":
        data = GappedSource(data)
        data.void = void
    return data


def require_observations(data: Source, table: Table, every_column: bool = True) -> None:
    """Raise unless some rows have something to compare, and unless they cover `every_column`."""
    if len(data.void) and not data.weights.any():
        raise ValueError(f"No row of X with a positive weight has anything to compare: {_void_kinds(data)}.")
    if every_column and data.space.gapped and not (observed := column_sums(data).observed[0, 0]).all():
        raise ValueError(
            f"Column {table.column_label(int(observed.argmin()))} of X is missing (NaN) in every row "
            "that counts, so no centre has a value for it. Drop it."
        )


def warn_of_void_rows(data: Source, stacklevel: int) -> None:
    """Count, in one warning, the rows that have nothing to compare."""
    if count := len(data.void):
        warnings.warn(
            f"{count} of the {data.n_rows} rows of X, first row {data.void[0]}, cannot be compared: "
            f"{_void_kinds(data)}. Such rows get the label -1, and move no centre.",
            UserWarning,
            stacklevel=stacklevel + 1,
        )


def _void_kinds(data: Source) -> str:
    flat = {"cosine": ["all zeros"], "correlation": ["constant"]}.get(data.space.metric, [])
    return f"each is {' or '.join(['all missing'] * data.space.gapped + flat)}"


def open_pair(
    X: Any, Y: Any, *, backend: str, metric: str, y_name: str = "Y", fitted: str | None = None
) -> tuple[Source, Source]:
    """Return two tables on one back end and in one working space. Neither may be a Dask array."""
    tables = read_table(X), read_table(Y, y_name)
    (n_left, n_features), (n_right, other_features) = (table.values.shape for table in tables)
    if n_features != other_features:
        raise ValueError(f"X has {n_features} features, but {y_name} has {other_features}.")
    tables[1].check_column_order(tables[0].columns, "X")
    on_device = any(table.place == "device" for table in tables)
    name = choose_backend(
        backend, max(n_left, n_right), float(n_left) * n_right * n_features, on_device, fitted
    )
    if issparse(tables[0].values) != issparse(tables[1].values):
        tables = _as_sparse(tables[0]), _as_sparse(tables[1])
    left, right = (_open_on(name, table) for table in tables)
    space = checked_space([(left, tables[0]), (right, tables[1])], metric)
    return _prepared(left, space), _prepared(right, space)


def _as_sparse(table: Table) -> Table:
    values = to_host(table.values)
    return replace(table, values=csr_array(values.astype(working_dtype(values.dtype), copy=False)))


def deliver(data: Source, per_row: Any) -> Any:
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
    suspect = 100 * n_rows if n_rows == n_clusters > 1 else 100_000 if n_rows <= 4 else math.inf
    if n_features >= suspect and not issparse(table.values):
        raise ValueError(f"X has only {n_rows} rows, of {n_features:,} features. {TRANSPOSE_HINT}")
    check_center_values(n_clusters, n_features)


def check_center_values(n_clusters: int, n_features: int) -> None:
    """Raise if the centres would be too large."""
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


def place_rows(
    table: Table, backend: str, n_clusters: int, fitted: str | None, to_fit: bool = False
) -> Source:
    """Return the source of a table on the back end that suits it, without reading a value."""
    if table.place == "dask":
        from gpuclust.backends.dask.executor import DaskExecutor

        return DaskExecutor(requested_backend(backend), n_clusters).open(table.values)
    n_rows, n_features = table.values.shape
    # Comparing a distance costs as much as 8 features, and reading and summing a row as much as 8 centres.
    work = float(n_rows) * (n_clusters + 8) * (n_features + 8)
    return _open_on(choose_backend(backend, n_rows, work, table.place == "device", fitted, to_fit), table)


def _open_on(backend: str, table: Table) -> Source:
    download = table.place == "device" and backend != "cuda"
    if issparse(table.values):
        data: Source = SparseSource(executor_of(backend), table.values)
    else:
        values = to_host(table.values) if download else table.values
        data = executor_of(backend).open(values, 0, table.may_copy)
    data.came_from_device = table.place == "device"
    return data


def checked_space(
    opened: Sequence[tuple[Source, Table]],
    metric: str,
    centers: np.ndarray | None = None,
    dtype: Any = None,
    weight_unit: float = 1.0,
) -> Space:
    """Raise for any fault in the tables' values, and return a space in which no distance is lost."""
    extents, gapped = zip(*[_scan(data, table, metric) for data, table in opened], strict=True)
    if centers is not None:
        extents += (extent_of[opened[0][0].backend](centers),)
    extent = reduce(Extent.merge, extents)
    if any(gapped):
        unseen = extent.low > extent.high
        extent.low[unseen] = extent.high[unseen] = 0
    dtype = np.dtype(dtype or max([working_dtype(table.values.dtype) for _, table in opened]))
    covering = partial(
        Space.covering, extent.low, extent.high, metric=metric, weight_unit=weight_unit, gapped=any(gapped)
    )
    space = covering(dtype)
    if metric in ROW_METRICS or not (space.scale < 1 or (extent.has_tiny and dtype == np.float32)):
        return space
    # Huge values, such as a raster's fill value, or tiny ones: do the smallest rows keep their distances?
    origin = np.zeros(space.n_features) if space.origin is None else space.origin
    sources = [data for data, _ in opened] + ([] if centers is None else [executor_of("numpy").open(centers)])
    least = min(data.run(smallest_row, origin).value for data in sources)
    if space.scale == 1 and least >= TINY:
        return space
    space = covering(dtype, stretch=True)
    if least * space.scale >= _LEAST_ROW[dtype.itemsize]:
        return space
    if dtype == np.float32:
        return covering(np.dtype(float))
    raise ValueError(
        f"Values as large as {max(-extent.low.min(), extent.high.max()):.3g} leave no precision for the "
        f"distances between rows as small as {least:.3g}. "
        "If the large ones stand for missing data, drop their rows."
    )


def _scan(data: Source, table: Table, metric: str) -> tuple[Extent, bool]:
    """Return the values' range, and whether to treat them as gapped. This also finds the `void` rows."""
    if data.is_sparse and metric == "correlation":
        raise ValueError(
            f'metric="correlation" does not take sparse input, as it would make {table.name} dense. '
            f'Use metric="cosine", or pass {table.name}.toarray().'
        )
    extent = data.run(scan, metric)
    faulty = bool(extent.bad_cell) or extent.flat_row is not None
    gapped = faulty and table.nan_policy == "omit" and not data.is_sparse
    if gapped:
        gaps = data.run(scan_gaps, metric)
        extent, data.void = gaps.extent, gaps.void
    elif data.is_sparse and metric == "cosine":
        data.void = np.flatnonzero(np.diff(data.values.indptr) == 0)
    if extent.bad_cell:
        row, column = extent.bad_cell
        value = float(to_host(table.values[row : row + 1])[0, column])
        raise table.cell_error(row, column, "infinity" if math.isinf(value) else "NaN")
    if extent.flat_row is not None:
        fault = "all zeros, so it has no direction" if metric == "cosine" else "constant, so it has no shape"
        raise ValueError(
            f"In {table.name}, row {extent.flat_row} is {fault} under metric={metric!r}. Drop such rows"
            + (', or pass nan_policy="omit" to give them the label -1.' if table.nan_policy else ".")
        )
    return extent, gapped
