"""Indices of fuzzy clusterings."""

from typing import Any

from gpuclust.algorithms.indices import formulas
from gpuclust.algorithms.indices.partitions import Memberships, Need, hardened
from gpuclust.backends.arrays import to_host
from gpuclust.inputs.labels import read_memberships
from gpuclust.inputs.opening import open_data
from gpuclust.inputs.parameters import check_real
from gpuclust.inputs.tables import read_dense, read_table
from gpuclust.metrics._shared import checked_pairs, documented

_MODEL = {
    "centers": """centers : array-like of shape (n_clusters, n_features)
    The clusters' centres, in the units of `X`.""",
    "m": """m : float, default=2
    The fuzzifier, 1 or more. For a fitted `FuzzyCMeans`, pass its ``m_``.""",
}


@documented()
def partition_coefficient(memberships: Any, *, backend: str = "auto") -> float:
    """Return the partition coefficient: the rows' mean sum of squared memberships.

    Parameters
    ----------
    {memberships}
    {backend}

    Returns
    -------
    float
        From 1 / k to 1; higher is crisper.
    """
    return formulas.partition_coefficient(read_memberships(memberships, backend))


@documented()
def modified_partition_coefficient(memberships: Any, *, backend: str = "auto") -> float:
    """Return the partition coefficient PC without its trend in k: ``1 - k (1 - PC) / (k - 1)``.

    Parameters
    ----------
    {memberships}
    {backend}

    Returns
    -------
    float
        From 0 to 1; higher is crisper.
    """
    return formulas.modified_partition_coefficient(read_memberships(memberships, backend))


@documented()
def partition_entropy(memberships: Any, *, backend: str = "auto") -> float:
    """Return the partition entropy: the rows' mean of ``-sum(u ln u)``, with 0 ln 0 = 0.

    Parameters
    ----------
    {memberships}
    {backend}

    Returns
    -------
    float
        From 0 to ln k; lower is crisper.
    """
    return formulas.partition_entropy(read_memberships(memberships, backend))


@documented(**_MODEL)
def xie_beni_score(X: Any, memberships: Any, centers: Any, m: float = 2, *, backend: str = "auto") -> float:
    """Return the Xie-Beni index, ``J / (n * least squared distance between centres)``.

    J is the sum over rows and clusters of membership ** m times the squared distance.

    Parameters
    ----------
    {X}
    {memberships}
    {centers}
    {m}
    {backend}

    Returns
    -------
    float
        0 or more; lower is better. Infinity if two centres coincide.
    """
    return formulas.xie_beni(_open_model(X, memberships, centers, m, backend))


@documented(**_MODEL)
def fukuyama_sugeno_score(
    X: Any, memberships: Any, centers: Any, m: float = 2, *, backend: str = "auto"
) -> float:
    """Return the Fukuyama-Sugeno index: the fuzzy scatter within clusters less that between them.

    It sums membership ** m times (the squared distance from row to centre, less that from the centre to
    the mean of all rows).

    Parameters
    ----------
    {X}
    {memberships}
    {centers}
    {m}
    {backend}

    Returns
    -------
    float
        In the data's units, squared; lower is better.
    """
    return formulas.fukuyama_sugeno(_open_model(X, memberships, centers, m, backend))


@documented()
def fuzzy_silhouette_score(X: Any, memberships: Any, *, backend: str = "auto") -> float:
    """Return the fuzzy silhouette.

    It is the mean silhouette of each row in its strongest cluster, weighted by the row's largest membership
    less its second largest.

    Parameters
    ----------
    {X}
    {memberships}
    {backend}

    Returns
    -------
    float
        From −1 to 1; higher is better.
    """
    data = open_data(X, backend=backend, all_pairs="fuzzy_silhouette_score")
    labelling, leads = hardened(to_host(read_memberships(memberships, backend, data).values))
    return formulas.fuzzy_silhouette(checked_pairs(data, labelling, Need.PAIR_MEANS), leads)


def _open_model(X: Any, memberships: Any, centers: Any, m: float, backend: str) -> Memberships:
    m, table = check_real("m", m, 1), read_table(X)
    points = to_host(open_data(read_dense(centers, "centers"), backend="numpy").values).astype(float)
    if points.shape[1] != table.values.shape[1]:
        raise ValueError(f"X has {table.values.shape[1]} features, but centers has shape {points.shape}.")
    data = open_data(table, backend=backend, n_clusters=len(points), centers=points)
    fuzzy = read_memberships(memberships, backend, data)
    if fuzzy.k != len(points):
        raise ValueError(f"memberships has {fuzzy.k} columns, but there are {len(points)} centers.")
    return fuzzy.about(points, m)
