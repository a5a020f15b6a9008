"""Indices that compare all pairs of rows: exactly, in quadratic time and linear memory."""

from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from gpuclust.algorithms.indices import formulas
from gpuclust.algorithms.indices.partitions import Labelling, Need, Pairs, Partition
from gpuclust.backends.arrays import to_host
from gpuclust.backends.source import Source
from gpuclust.inputs.labels import read_labels
from gpuclust.inputs.opening import deliver, open_data
from gpuclust.inputs.parameters import check_integer, check_option
from gpuclust.metrics._shared import checked_pairs, documented
from gpuclust.metrics.pairwise import METRICS

SYNONYMS = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}
"""scikit-learn's other names for the metrics."""

_METRIC = """metric : str, default="euclidean"
    "euclidean", "sqeuclidean", "manhattan", "cosine" or "correlation". With "precomputed", `X` is a square
    matrix of distances, which is reduced on the host."""


@documented(metric=_METRIC)
def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: str = "euclidean",
    sample_size: int | None = None,
    random_state: Any = None,
    ignore_label: Any = None,
    backend: str = "auto",
) -> float:
    """Return the mean of the rows' silhouettes (see `silhouette_samples`).

    Parameters
    ----------
    {X}
    {labels}
    {metric}
    sample_size : int, optional
        Use only this many random rows. By default all rows are used, and the result is exact.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        The seed of that sample. An integer draws the same rows as in scikit-learn.
    {ignore_label}
    {backend}

    Returns
    -------
    float
        From −1 to 1; higher is better.
    """
    return float(_silhouettes(X, labels, metric, sample_size, random_state, ignore_label, backend)[1].mean())


@documented(metric=_METRIC)
def silhouette_samples(
    X: Any,
    labels: Any,
    *,
    metric: str = "euclidean",
    sample_size: int | None = None,
    random_state: Any = None,
    ignore_label: Any = None,
    backend: str = "auto",
) -> Any:
    """Return each row's silhouette, ``(b - a) / max(a, b)``.

    a is the row's mean distance to the other rows of its cluster, and b its least mean distance to another
    cluster. A row that is alone in its cluster scores 0.

    Parameters
    ----------
    {X}
    {labels}
    {metric}
    sample_size : int, optional
        Use only this many random rows. By default all rows are used, and the result is exact.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        The seed of that sample. An integer draws the same rows as in scikit-learn.
    {ignore_label}
    {backend}

    Returns
    -------
    array of shape (n_samples,)
        From −1 to 1, in the dtype computed in; CuPy if `X` is on a GPU. Rows that `ignore_label` or
        `sample_size` leave out have NaN.

    Examples
    --------
    >>> from gpuclust import metrics
    >>> metrics.silhouette_samples([[0], [1], [10]], [1, 1, 3]).round(3)
    array([0.9  , 0.889, 0.   ])
    """
    pairs, silhouettes = _silhouettes(X, labels, metric, sample_size, random_state, ignore_label, backend)
    by_row = np.full(pairs.data.n_rows, np.nan, pairs.data.space.dtype)
    by_row[pairs.order] = silhouettes
    return deliver(pairs.data, by_row)


@documented()
def dunn_score(X: Any, labels: Any, *, ignore_label: Any = None, backend: str = "auto") -> float:
    """Return the Dunn index: the least distance between clusters over the greatest within one.

    Both are distances between two rows.

    Parameters
    ----------
    {X}
    {labels}
    {ignore_label}
    {backend}

    Returns
    -------
    float
        0 or more; higher is better.
    """
    data, labelling = _open(X, labels, ignore_label, backend, "dunn_score")
    return formulas.dunn(checked_pairs(data, labelling, Need.PAIR_EXTREMES))


@documented()
def cs_score(X: Any, labels: Any, *, ignore_label: Any = None, backend: str = "auto") -> float:
    """Return the CS index: the clusters' widths over their centres' separation.

    It is the sum over clusters of the mean of each row's greatest distance within the cluster, over the sum
    of each centre's distance to the nearest other.

    Parameters
    ----------
    {X}
    {labels}
    {ignore_label}
    {backend}

    Returns
    -------
    float
        0 or more; lower is better. Infinity if every centre coincides with another.
    """
    data, labelling = _open(X, labels, ignore_label, backend, "cs_score")
    return formulas.cs(checked_pairs(data, labelling, Need.PAIR_EXTREMES), Partition(data, labelling))


@documented()
def cop_score(X: Any, labels: Any, *, ignore_label: Any = None, backend: str = "auto") -> float:
    """Return the COP index: the clusters' cohesion over their furthest-neighbour separation.

    It is the mean of each row's distance to its centre, divided by the least, over rows outside its cluster,
    of their greatest distance to that cluster.

    Parameters
    ----------
    {X}
    {labels}
    {ignore_label}
    {backend}

    Returns
    -------
    float
        0 or more; lower is better.
    """
    data, labelling = _open(X, labels, ignore_label, backend, "cop_score")
    return formulas.cop(checked_pairs(data, labelling, Need.PAIR_EXTREMES), Partition(data, labelling))


@documented()
def dbcv_score(
    X: Any, labels: Any, *, metric: str = "euclidean", ignore_label: Any = -1, backend: str = "auto"
) -> float:
    """Return DBCV, the density-based index, which suits clusters of any shape.

    A cluster is valid if its densest path to another cluster is sparser than the sparsest link within it.
    Copies of a row do not add to its density, and a row that is alone in its cluster counts as noise.

    Parameters
    ----------
    {X}
    {labels}
    metric : {"euclidean", "sqeuclidean", "manhattan", "cosine", "correlation"}, default="euclidean"
        The default follows the paper's definition and the hdbscan package. Some programs use "sqeuclidean".
    ignore_label : hashable, default=-1
        The label of noise. Such rows count as 0, so setting rows aside has a price. None is no noise.
    {backend}

    Returns
    -------
    float
        From −1 to 1; higher is better. 0 if only one cluster has more than one row.

    Raises
    ------
    ValueError
        Like the silhouette, if there are fewer than two clusters beside the noise, or every row is alone.

    References
    ----------
    D. Moulavi, P. A. Jaskowiak, R. J. G. B. Campello, A. Zimek and J. Sander, "Density-based clustering
    validation", SIAM International Conference on Data Mining, 2014.
    """
    metric = check_option("metric", SYNONYMS.get(str(metric), metric), METRICS)
    data, labelling = _open(X, labels, ignore_label, backend, "dbcv_score", metric)
    return formulas.dbcv(checked_pairs(data, labelling, Need.REACHABILITY))


def _open(
    X: Any, labels: Any, ignore_label: Any, backend: str, caller: str, metric: str = "euclidean"
) -> tuple[Source, Labelling]:
    data = open_data(X, backend=backend, metric=metric, all_pairs=caller)
    return data, read_labels(labels, data, ignore_label)


def _silhouettes(
    X: Any,
    labels: Any,
    metric: str,
    sample_size: int | None,
    random_state: Any,
    ignore_label: Any,
    backend: str,
) -> tuple[Pairs, np.ndarray]:
    """Return the rows that count, and their silhouettes."""
    metric = check_option("metric", SYNONYMS.get(str(metric), metric), (*METRICS, "precomputed"))
    given = metric == "precomputed"
    if sample_size is not None:
        check_integer("sample_size", sample_size, 3)
    data, labelling = _open(
        X, labels, ignore_label, backend, "The silhouette", "euclidean" if given else metric
    )
    among = None
    if sample_size is not None and sample_size < data.n_rows:
        rng = (
            random_state
            if isinstance(random_state, np.random.Generator)
            else check_random_state(random_state)
        )
        among = np.sort(rng.permutation(data.n_rows)[:sample_size])
    pairs = checked_pairs(data, labelling, Need.PAIR_MEANS, among)
    return pairs, _from_distances(pairs, labelling) if given else pairs.silhouettes


def _from_distances(pairs: Pairs, labelling: Labelling) -> np.ndarray:
    """Return the silhouettes of a matrix of distances, which scikit-learn reduces as fast as it is read."""
    from sklearn.metrics import silhouette_samples as reduce

    distances, codes = to_host(pairs.data.values), to_host(labelling.codes)
    if distances.shape[0] != distances.shape[1]:
        raise ValueError(
            f'With metric="precomputed", X must be a square matrix; got shape {distances.shape}.'
        )
    if pairs.n == distances.shape[0]:
        return reduce(distances, codes, metric="precomputed")[pairs.order]
    kept = distances[np.ix_(pairs.order, pairs.order)]
    return reduce(kept, codes[pairs.order], metric="precomputed")
