"""Distances between all pairs of rows."""

from typing import Any

from gpuclust.backends.steps.distances import all_distances
from gpuclust.inputs.opening import deliver, open_data, open_pair, refuse_partitioned
from gpuclust.inputs.parameters import check_option

METRICS = ("euclidean", "sqeuclidean", "manhattan", "cosine", "correlation")


def pairwise_distances(X: Any, Y: Any = None, metric: str = "euclidean", *, backend: str = "auto") -> Any:
    """Return the distance from every row of `X` to every row of `Y`.

    Small distances keep their precision, and equal rows are exactly 0 apart.

    Parameters
    ----------
    X : array-like of shape (n_x, n_features)
        An array, sparse matrix, frame or device array.
    Y : array-like of shape (n_y, n_features), optional
        By default, `X` itself.
    metric : {"euclidean", "sqeuclidean", "manhattan", "cosine", "correlation"}, default="euclidean"
        "cosine" and "correlation" are 1 minus the similarity.
    backend : {"auto", "cuda", "cpu", "numba", "numpy"}, default="auto"
        Where to compute.

    Returns
    -------
    array of shape (n_x, n_y)
        float32 if that holds both inputs, else float64. CuPy if `X` is on a GPU.

    Examples
    --------
    >>> from gpuclust import metrics
    >>> metrics.pairwise_distances([[0, 0]], [[3, 4], [0, 1]])
    array([[5., 1.]])
    """
    check_option("metric", metric, METRICS)
    for table in (X, Y):
        refuse_partitioned(table, "pairwise_distances")
    if Y is None:
        left = right = open_data(X, backend=backend, metric=metric, all_pairs="pairwise_distances")
    else:
        left, right = open_pair(X, Y, backend=backend, metric=metric)
    return deliver(left, left.run(all_distances, right, left.space.distance, left.space.distance_unit))
