"""Clusters against known classes, as a table of counts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csr_array

from gpuclust.plot._agreement import Agreement
from gpuclust.plot._clustering import Clustering, is_model
from gpuclust.plot._groups import Groups
from gpuclust.plot._style import PLAIN, one_panel, plot_doc, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED = 100
_MOST_COUNTED = 20
"""Cells along a side that leave room for a number in each."""
_MOST_CELLS = 400
"""Along a side. More would be smaller than a pixel, so neighbours share a cell."""


@plot_doc
def agreement(labels: Any, y_true: Any, *, ax: Axes | None = None) -> Axes:
    """Draw how each cluster's rows divide among known classes.

    Clusters are paired one to one with the classes so that most rows agree, and are listed in the order of
    their classes. Agreement is then a diagonal, a split class is a column, and a mixed cluster is a row.

    Parameters
    ----------
    labels : array-like of shape (n_samples,), or fitted clusterer
        Hashable labels, or a model or pipeline whose ``labels_`` are taken. −1 marks outliers.
    y_true : array-like of shape (n_samples,)
        Known classes, as any hashable values. Rows of the class −1 have none, and do not count in the scores.
    {ax}

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on. Its title has the share of rows that agree, and the adjusted Rand index.

    Examples
    --------
    >>> from gpuclust import plot
    >>> plot.agreement([0, 0, 1, 1], ["b", "b", "b", "a"]).get_title()
    '75% of rows agree; adjusted Rand index 0.00'
    """
    clustering = Clustering.of_labels(labels)
    if len(y_true) != clustering.n_rows:
        raise ValueError(
            f"y_true must have one entry for each of the {clustering.n_rows:,} labels; got {len(y_true):,}."
            + " For other rows than those of its last fit or batch, pass the model's predict(X)."
            * is_model(labels)
        )
    compared = Agreement(clustering, y_true)
    clusters, classes = compared.clusters, compared.classes
    # A cluster without a class of its own follows the one that took its largest class.
    unpaired = compared.partners < 0
    near = np.where(unpaired, compared.counts.argmax(axis=1), compared.partners)
    rows = np.lexsort((unpaired, near, np.arange(len(near)) >= clusters.k))
    columns = np.arange(len(classes.names))
    counts = (_pooling(len(rows)) @ compared.counts[rows] @ _pooling(len(columns)).T).toarray()
    shares = counts / counts.sum(axis=1, keepdims=True)

    names = _names(clusters, rows), _names(classes, columns)
    height, width = (float(np.clip(0.115 * n, 3.8, 11)) for n in (len(rows), len(columns)))
    longest = [0.06 * max(map(len, side), default=0) for side in names]
    upright = sum(len(name) + 2 for name in names[1]) > 11 * width
    ax = one_panel(ax, (width + 2.2 + longest[0], height + 1 + longest[1] * upright))
    image = ax.imshow(
        100 * np.ma.masked_equal(shares, 0),
        cmap="Blues",
        norm=_root_scale(),
        aspect="auto",
        interpolation="none",
        extent=(-0.5, len(columns) - 0.5, len(rows) - 0.5, -0.5),
    )
    ax.figure.colorbar(image, ax=ax, label="% of the cluster's rows", shrink=min(1, 4 / height), pad=0.02)
    for axis, side, turn in ((ax.yaxis, names[0], 0), (ax.xaxis, names[1], 90 * upright)):
        size = "small" if len(side) <= 30 else 6.5
        axis.set_ticks(range(len(side)), side, fontsize=size, rotation=turn, **PLAIN)
    if max(counts.shape) <= _MOST_COUNTED:
        style: dict[str, Any] = {"ha": "center", "va": "center", "in_layout": False}
        style["fontsize"] = min(9, 80 * width / len(columns) / (len(f"{counts.max():,}") + 1))
        for row, column in zip(*counts.nonzero(), strict=True):
            ink = "white" if shares[row, column] > 0.35 else "black"
            ax.text(column, row, f"{counts[row, column]:,}", color=ink, **style)
    else:
        ax.grid(color="0.5", alpha=0.15, linewidth=0.4)
    ax.set_ylabel("cluster" if names[0] else f"{clusters.k:,} clusters")
    ax.set_xlabel("class" if names[1] else f"{classes.k:,} classes")
    ax.set_title(compared.summary, fontsize="medium")
    return ax


def _names(groups: Groups, codes: np.ndarray) -> list[str]:
    return [shortened(groups.title(code), 32) for code in codes] if len(codes) <= _MOST_NAMED else []


def _pooling(n: int) -> csr_array:
    """Return the matrix that sums `n` rows into the cells of a side."""
    return csr_array((np.ones(n, np.int64), (np.arange(n) * min(n, _MOST_CELLS) // n, np.arange(n))))


def _root_scale() -> Any:
    """Return a colour scale on which a few percent still show."""
    from matplotlib.colors import PowerNorm

    return PowerNorm(0.5, 0, 100)
