"""Rows as points in one panel: clusters, the centres' paths, and FLAME's structure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gpuclust.backends.arrays import to_host
from gpuclust.plot._agreement import Agreement
from gpuclust.plot._cloud import Cloud
from gpuclust.plot._clustering import Clustering
from gpuclust.plot._groups import Groups, fair_sample
from gpuclust.plot._names import MOST_NAMES
from gpuclust.plot._style import (
    MOST_IN_LEGEND,
    counted,
    dots,
    legend,
    marker_area,
    one_panel,
    plot_doc,
    shortened,
    swatch,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARKS = 3_000
"""Supporting objects or outliers. More would hide the rows."""
_MOST_RINGS = 100
"""More would smudge the picture."""
_CROWDED = 30
"""So many clusters need a larger figure for their names."""
_PALENESS = 0.65
_CENTER: dict[str, Any] = {"marker": "X", "edgecolors": "black", "zorder": 4}


@plot_doc
def clusters(
    X: Any,
    model: Any,
    y_true: Any = None,
    *,
    features: Any = None,
    embedding: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the rows in the colours of their clusters, with each cluster's name on it, and the centres.

    Parameters
    ----------
    {X}
    model : fitted clusterer, or array-like of shape (n_samples,)
        Any estimator of gpuclust or scikit-learn, a pipeline that ends in one, or hashable labels. A model
        with ``predict`` also takes rows that it was not fitted on. The label −1 is drawn grey, as outliers.
    y_true : array-like of shape (n_samples,), optional
        Known classes. They are paired one to one with the clusters so that most rows agree, and the other
        rows are misassigned: ringed if they are few, and otherwise pale. Rows of the class −1 do not count.
        `agreement` shows which classes each cluster mixes.
    {features}
    {embedding}
    {ax}

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.

    Examples
    --------
    >>> from gpuclust import KMeans, datasets, plot
    >>> X, y = datasets.make_overlapping(random_state=0)
    >>> ax = plot.clusters(X, KMeans(5, random_state=0).fit(X), y_true=y)
    """
    clustering = Clustering.of_points(X, model, features, embedding)
    groups = clustering.groups
    listed = np.flatnonzero(groups.sizes)
    found = np.count_nonzero(listed < groups.k)
    compared = None if y_true is None else Agreement(clustering, y_true)
    cloud = Cloud(clustering, features, embedding, 2 * groups.codes + compared.wrong if compared else None)
    wrong = compared.wrong[cloud.positions] if compared else np.zeros(len(cloud.positions), bool)
    ringed = wrong.sum() <= _MOST_RINGS

    ax = one_panel(ax, (9, 7)) if found > _CROWDED else one_panel(ax)
    cloud.draw(ax, among=None if ringed else ~wrong)
    few = found <= MOST_IN_LEGEND
    entries, heading = _cluster_entries(
        groups, listed if few else listed[listed >= groups.k], compared, ringed
    )
    centers = np.empty((0, 2))
    # Among dozens of clusters, a cross beside each name would only crowd the picture. A centre of unit length
    # lies outside its own rows once they are projected.
    off_rows = clustering.metric == "cosine" and clustering.n_features > 2
    if (
        (few or found > MOST_NAMES)
        and clustering.centers is not None
        and cloud.plane.places_centers
        and not off_rows
    ):
        centers = cloud.plane.place(clustering.centers)
        size, pale = max(4 * marker_area(len(centers) ** 2), 14), 0.6 + 0.4 * groups.colors[: len(centers)]
        dots(ax, centers, s=size, c=pale, linewidths=min(1, size / 30), label="centres", **_CENTER)
        entries.append((swatch("white", "X", markeredgecolor="black", markersize=8), "centres"))
    if compared and ringed:
        ring: dict[str, Any] = {"facecolors": "none", "edgecolors": "black", "linewidths": 1, "zorder": 3}
        dots(ax, cloud.points[wrong], s=2 * cloud.areas[wrong] + 20, label="misassigned", **ring)
        entries.append((swatch("black", markerfacecolor="none"), f"{compared.wrong.sum():,} misassigned"))
    elif compared:
        cloud.draw(ax, _PALENESS, wrong, label="misassigned", zorder=0.9)
        entries.append((swatch("0.8"), f"{compared.wrong.sum():,} misassigned (pale)"))
    cloud.caption(ax, listed, centers if few else ())
    legend(ax, entries, heading if few else None)
    cloud.plane.label(ax)
    title = (
        counted(found, "cluster")
        if clustering.model is None
        else f"{clustering.name}: {counted(found, 'cluster')}"
    )
    ax.set_title(
        f"{title}\n{compared.summary}" if compared else title, fontsize="medium" if compared else None
    )
    return ax


def _cluster_entries(
    groups: Groups, codes: np.ndarray, compared: Agreement | None, ringed: bool
) -> tuple[list[Any], str]:
    """Return the legend's lines for some clusters, and the heading that explains them."""
    paired = [code for code in codes.tolist() if compared and compared.partners[code] >= 0]
    # Labels that are the classes themselves need no second name.
    renamed = compared and any(
        str(compared.classes.names[compared.partners[code]]) != groups.title(code) for code in paired
    )
    entries = []
    for code in codes.tolist():
        name, figures = shortened(groups.title(code), 30), f"{groups.sizes[code]:,}"
        if compared and code in paired:
            name += f": {shortened(compared.partner_title(code), 24)}" if renamed else ""
            figures += "" if ringed else f"; {compared.purity(code)}"
        elif renamed and code < groups.k:
            name += ": unpaired"
        entries.append((swatch(groups.colors[code]), f"{name} ({figures})"))
    return entries, f"cluster{': class' if renamed else ''} (rows{'' if ringed else '; agreeing'})"


@plot_doc
def center_paths(X: Any, model: Any, *, features: Any = None, ax: Axes | None = None) -> Axes:
    """Draw the path of each centre, from its start to its end, over the rows.

    The paths are those of the model's last run, which is short after a good start. For long ones, fit with
    ``init="random"``, and for `KMeans` also ``refine=False``.

    Parameters
    ----------
    {X}
    model : KMeans or FuzzyCMeans
        A fitted model, or a `BestK` or pipeline that holds one.
    {features}
    {ax}

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on. With one feature, the height is the iteration.
    """
    from matplotlib.collections import LineCollection

    clustering = Clustering(X, model)
    clustering.require(
        "center_history_", "center_paths", "a center_history_", "KMeans or FuzzyCMeans of gpuclust"
    )
    cloud = Cloud(clustering, features, needs_centers=True)
    paths = cloud.plane.place(clustering.model.center_history_.astype(float))
    steps, k, n_iter = len(paths), paths.shape[1], clustering.model.n_iter_
    if cloud.plane.is_line:
        paths[..., 1] = np.linspace(0, n_iter, steps)[:, None]
        cloud.points[:, 1] *= n_iter

    ax = one_panel(ax)
    cloud.draw(ax, _PALENESS)
    cloud.caption(ax)
    colors, size = clustering.groups.colors[:k], marker_area(k**2)
    ax.add_collection(
        LineCollection(list(paths.swapaxes(0, 1)), colors=0.7 * colors, linewidths=1.5, zorder=3)
    )
    if steps > 2:
        dots(ax, paths[1:-1].reshape(-1, 2), c=np.tile(0.7 * colors, (steps - 2, 1)), s=size / 2, zorder=3)
    edge = min(1, size / 8)
    dots(
        ax,
        paths[0],
        facecolors="white",
        edgecolors=0.7 * colors,
        linewidths=1.5 * edge,
        s=2 * size,
        zorder=4,
        label="start",
    )
    dots(ax, paths[-1], c=colors, s=4 * size, linewidths=edge, label="end", **_CENTER)
    legend(
        ax,
        [
            (swatch("black", markerfacecolor="white"), "start"),
            (swatch("black", ".", linestyle="-"), "each iteration" if steps > n_iter else "steps not kept"),
            (swatch("0.6", "X", markeredgecolor="black", markersize=8), "end"),
        ],
    )
    cloud.plane.label(ax, "iteration")
    if cloud.plane.is_line:
        ax.locator_params(axis="y", integer=True)
    ax.set_title(f"{clustering.name}: the centres over {counted(n_iter, 'iteration')}")
    return ax


@plot_doc
def flame_structure(
    X: Any, model: Any, *, features: Any = None, embedding: Any = None, ax: Axes | None = None
) -> Axes:
    """Draw FLAME's supporting objects and outliers over its clusters.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The rows that the model was fitted on. With ``metric="precomputed"``, any coordinates of those rows.
    model : FLAME
        A fitted model, or a `BestK` or pipeline that holds one.
    {features}
    {embedding}
    {ax}

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    clustering = Clustering.of_points(X, model, features, embedding)
    clustering.require("support_indices_", "flame_structure", "supporting objects", "FLAME")
    if not clustering.is_training:
        raise ValueError(
            "Supporting objects and outliers are rows that FLAME was fitted on, but X is not those "
            f"{len(clustering.model.labels_):,} rows in their order. For other rows, use plot.clusters."
        )
    cloud, groups = Cloud(clustering, features, embedding), clustering.groups

    def placed(indices: Any, noun: str) -> tuple[np.ndarray, np.ndarray, str]:
        indices = to_host(indices)
        shown = indices[fair_sample(groups.codes[indices], _MOST_MARKS)]
        points = cloud.plane.locate(shown) if len(shown) else np.empty((0, 2))
        if cloud.plane.is_line:  # a row that is drawn already keeps its height
            _, here, there = np.intersect1d(shown, cloud.positions, return_indices=True)
            points[here] = cloud.points[there]
        drawn = f"\n({len(shown):,} drawn)" if len(shown) < len(indices) else ""
        return points, groups.colors[groups.codes[shown]], counted(len(indices), noun) + drawn

    supports, colors, support_words = placed(clustering.model.support_indices_, "supporting object")
    outliers, _, outlier_words = placed(clustering.model.outlier_indices_, "outlier")
    ax = one_panel(ax)
    cloud.draw(ax, _PALENESS)
    cloud.caption(ax)
    size = float(np.clip(900 / (len(supports) + len(outliers)) ** 0.55, 8, 130))
    edge = min(0.7, size / 80)
    star: dict[str, Any] = {"marker": "*", "edgecolors": "black", "linewidths": edge, "zorder": 4}
    dots(ax, supports, c=colors, s=size, label="supporting objects", **star)
    dots(
        ax, outliers, c="black", s=size / 3 + 3, marker="x", linewidths=edge + 0.5, zorder=3, label="outliers"
    )
    symbol = swatch("0.6", "*", markeredgecolor="black", markersize=10)
    legend(ax, [(symbol, support_words), (swatch("black", "x"), outlier_words)])
    cloud.plane.label(ax)
    ax.set_title(f"{clustering.name}: {counted(groups.k, 'cluster')}")
    return ax
