"""Indices and objectives that compare rows with their clusters' means, in linear time."""

from typing import Any

from gpuclust.algorithms.indices import formulas
from gpuclust.inputs.parameters import check_flag, check_option
from gpuclust.metrics._shared import documented, open_partition

_SQUARED = """squared : bool, default=True
    False sums plain distances instead, as in the tables of Castañeda Escobar (2019)."""


@documented()
def davies_bouldin_score(
    X: Any, labels: Any, *, scatter: str = "mean", ignore_label: Any = None, backend: str = "auto"
) -> float:
    """Return the Davies-Bouldin index: how much each cluster resembles its most similar neighbour.

    It is the mean over clusters j of the greatest ``(s_j + s_l) / distance between their centres``.

    Parameters
    ----------
    {X}
    {labels}
    scatter : {"mean", "rms"}, default="mean"
        s is the mean distance of a cluster's rows to its centre, as in scikit-learn, or their RMS distance.
    {ignore_label}
    {backend}

    Returns
    -------
    float
        0 or more; lower is better. Infinity if two centres coincide, where scikit-learn skips the pair.
    """
    rms = check_option("scatter", scatter, ("mean", "rms")) == "rms"
    return formulas.davies_bouldin(open_partition(X, labels, ignore_label, backend), rms)


@documented()
def calinski_harabasz_score(X: Any, labels: Any, *, ignore_label: Any = None, backend: str = "auto") -> float:
    """Return the Calinski-Harabasz index: the variance between clusters over that within them.

    It is ``(between sum of squares / (k - 1)) / (SSE / (n - k))``.

    Parameters
    ----------
    {X}
    {labels}
    {ignore_label}
    {backend}

    Returns
    -------
    float
        0 or more; higher is better. Infinity if every row lies on its centre and the centres differ.
    """
    return formulas.calinski_harabasz(open_partition(X, labels, ignore_label, backend))


@documented()
def score_function(
    X: Any, labels: Any, *, scale: bool = True, ignore_label: Any = None, backend: str = "auto"
) -> float:
    """Return the score function, ``1 - exp(-exp(bcd - wcd))``.

    bcd is the rows' mean distance from their centre to the mean of the centres, over k. wcd is the sum of
    the clusters' mean distances from row to centre.

    Parameters
    ----------
    {X}
    {labels}
    scale : bool, default=True
        Whether to divide by the widest range of a feature first. Otherwise the value depends on the units.
    {ignore_label}
    {backend}

    Returns
    -------
    float
        From 0 to 1; higher is better.
    """
    scale = check_flag("scale", scale)
    return formulas.score_function(open_partition(X, labels, ignore_label, backend), scale)


@documented()
def rmsstd_score(X: Any, labels: Any, *, ignore_label: Any = None, backend: str = "auto") -> float:
    """Return the root-mean-square standard deviation, ``sqrt(SSE / (n_features * (n - k)))``.

    Parameters
    ----------
    {X}
    {labels}
    {ignore_label}
    {backend}

    Returns
    -------
    float
        In the data's units. It falls as k grows, so look for an elbow.
    """
    return formulas.rmsstd(open_partition(X, labels, ignore_label, backend))


@documented()
def r_squared_score(X: Any, labels: Any, *, ignore_label: Any = None, backend: str = "auto") -> float:
    """Return R², the share of the total sum of squares that lies between the clusters.

    Parameters
    ----------
    {X}
    {labels}
    {ignore_label}
    {backend}

    Returns
    -------
    float
        From 0 to 1. It rises as k grows, so look for an elbow.
    """
    return formulas.r_squared(open_partition(X, labels, ignore_label, backend))


@documented()
def sv_score(X: Any, labels: Any, *, ignore_label: Any = None, backend: str = "auto") -> float:
    """Return the SV index: the centres' separation over the spread of the clusters' edges.

    It is the sum of each centre's distance to the nearest other, over the sum of each cluster's mean distance
    to its centre among its farthest tenth, rounded up.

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
    return formulas.sv(open_partition(X, labels, ignore_label, backend))


@documented()
def i_score(X: Any, labels: Any, *, ignore_label: Any = None, backend: str = "auto") -> float:
    """Return the I index, ``(E_1 / E_k * greatest distance between centres / k) ** 2``.

    E_k is the sum of the rows' distances to their centres, and E_1 that to the mean of all rows.

    Parameters
    ----------
    {X}
    {labels}
    {ignore_label}
    {backend}

    Returns
    -------
    float
        In the data's units, squared; higher is better.
    """
    return formulas.i_index(open_partition(X, labels, ignore_label, backend))


@documented(squared=_SQUARED)
def sse(
    X: Any, labels: Any, squared: bool = True, *, ignore_label: Any = None, backend: str = "auto"
) -> float:
    """Return the sum of squared distances from rows to their clusters' means.

    Parameters
    ----------
    {X}
    {labels}
    {squared}
    {ignore_label}
    {backend}

    Returns
    -------
    float
        0 or more; at one k, lower is better. A single cluster is allowed.
    """
    return _objective("sse", X, labels, squared, ignore_label, backend)


@documented(squared=_SQUARED)
def variance(
    X: Any, labels: Any, squared: bool = True, *, ignore_label: Any = None, backend: str = "auto"
) -> float:
    """Return the sum over clusters of their SSE divided by their size.

    Parameters
    ----------
    {X}
    {labels}
    {squared}
    {ignore_label}
    {backend}

    Returns
    -------
    float
        0 or more; at one k, lower is better. A single cluster is allowed.
    """
    return _objective("variance", X, labels, squared, ignore_label, backend)


@documented(squared=_SQUARED)
def weighted_inertia(
    X: Any, labels: Any, squared: bool = True, *, ignore_label: Any = None, backend: str = "auto"
) -> float:
    """Return the sum over clusters of their SSE times their share of the rows.

    Parameters
    ----------
    {X}
    {labels}
    {squared}
    {ignore_label}
    {backend}

    Returns
    -------
    float
        0 or more; at one k, lower is better. A single cluster is allowed.
    """
    return _objective("weighted_inertia", X, labels, squared, ignore_label, backend)


def _objective(name: str, X: Any, labels: Any, squared: bool, ignore_label: Any, backend: str) -> float:
    squared = check_flag("squared", squared)
    return formulas.objective(open_partition(X, labels, ignore_label, backend, compared=False), name, squared)
