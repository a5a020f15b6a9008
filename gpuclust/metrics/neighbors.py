"""Nearest neighbours."""

import warnings
from typing import Any

import numpy as np

from gpuclust.algorithms.neighbors.search import SEARCHES, chosen_search, nearest_rows
from gpuclust.backends.source import Source
from gpuclust.backends.steps.neighbors import MAX_GRAPH_ROWS
from gpuclust.inputs.opening import deliver, open_data, open_pair, refuse_partitioned
from gpuclust.inputs.parameters import check_integer, check_option
from gpuclust.inputs.tables import Table, read_table
from gpuclust.metrics.pairwise import METRICS


def nearest_neighbors(
    X: Any,
    n_neighbors: int,
    queries: Any = None,
    metric: str = "euclidean",
    *,
    search: str = "exact",
    backend: str = "auto",
) -> tuple[Any, Any]:
    """Find the nearest rows of `X`, in memory that is linear in the number of rows.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The rows to search among: an array, sparse matrix, frame or device array.
    n_neighbors : int
        How many to find for each query. If `X` has too few rows, all are returned, with a warning.
    queries : array-like of shape (n_queries, n_features), optional
        By default, the rows of `X`. A row is then not its own neighbour, although its copies are.
    metric : {"euclidean", "sqeuclidean", "manhattan", "cosine", "correlation"}, default="euclidean"
        "cosine" and "correlation" are 1 minus the similarity.
    search : {"exact", "approximate", "auto"}, default="exact"
        "approximate" finds at least about 95% of the true neighbours, the same ones on every run, and their
        exact distances. "auto" chooses it for 20,000 or more wide, dense rows and queries.
    backend : {"auto", "cuda", "cpu", "numba", "numpy"}, default="auto"
        Where to compute. Back ends may choose differently among rows that are equally near.

    Returns
    -------
    distances : array of shape (n_queries, n_neighbors)
        Ascending in each row. float32 if that holds the input, else float64. CuPy for queries on a GPU.
    indices : array of shape (n_queries, n_neighbors)
        The positions of those rows in `X`, as int64.

    Examples
    --------
    >>> from gpuclust import metrics
    >>> metrics.nearest_neighbors([[0], [1], [5]], 1)[1]
    array([[1],
           [0],
           [1]])
    """
    count = check_integer("n_neighbors", n_neighbors, 1)
    check_option("metric", metric, METRICS)
    check_option("search", search, SEARCHES)
    for given in (X, queries):
        refuse_partitioned(given, "nearest_neighbors")
    table = read_table(X)
    if queries is None and table.values.shape[0] == 1:
        raise ValueError("X has only 1 sample, which has no neighbours. Pass more rows, or queries.")
    count = usable_neighbors(count, table, own=queries is None, stacklevel=3)
    if queries is None:
        asking = data = open_data(table, backend=backend, metric=metric, all_pairs="nearest_neighbors")
    else:
        data, asking = open_pair(table, queries, backend=backend, metric=metric, y_name="queries")
    search = search_for(search, data, asking.n_rows)
    distances, indices = nearest_rows(
        data, count, None if queries is None else asking, search, data.space.distance_unit
    )
    return deliver(asking, distances), deliver(asking, indices.astype(np.int64))


def search_for(search: str, data: Source, n_queries: int) -> str:
    """Resolve "auto". Sparse rows are searched exactly, through the entries that two rows share."""
    if data.is_sparse and search == "approximate":
        raise ValueError('search="approximate" does not take sparse input. Use search="exact".')
    return "exact" if data.is_sparse else chosen_search(search, data.n_rows, n_queries, data.n_features)


def usable_neighbors(count: int, table: Table, own: bool, stacklevel: int) -> int:
    """Return `count`, lowered with a warning if the table has fewer rows. With `own`, one is the query."""
    n_rows = table.values.shape[0]
    if n_rows > MAX_GRAPH_ROWS:
        raise ValueError(f"X has {n_rows:,} rows; the limit of a neighbour search is {MAX_GRAPH_ROWS:,}.")
    if count > n_rows - own:
        message = f"n_neighbors={count} is too many for {n_rows} rows; using {n_rows - own}."
        warnings.warn(message, UserWarning, stacklevel=stacklevel)
    return min(count, n_rows - own)
