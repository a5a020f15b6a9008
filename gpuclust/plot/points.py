"""Rows as points in one panel: clusters, the centres' paths, and FLAME's structure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gpuclust.backends.arrays import to_host
from gpuclust.plot._clustering import Clustering
from gpuclust.plot._groups import Groups, fair_sample, matched_classes
from gpuclust.plot._plane import Plane
from gpuclust.plot._style import (
    MOST_IN_LEGEND,
    PALETTE,
    PLAIN,
    counted,
    dots,
    footnote,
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
_PALENESS = 0.65
_CENTER: dict[str, Any] = {"marker": "X", "edgecolors": "black", "zorder": 4}


class Cloud:
    """A sample of the rows on a plane, in drawing order: shuffled, and with the rarest clusters on top."""

    def __init__(self, clustering: Clustering, features: Any, strata: Any = None, most: int = 0) -> None:
        groups = clustering.groups
        size = min(clustering.most_rows, most or clustering.most_rows)
        self.positions = fair_sample(groups.codes if strata is None else strata, size)
        rows = clustering.rows(self.positions)
        self.plane = Plane(clustering, rows, features)
        self.codes, self.points = groups.codes[self.positions], self.plane.place(rows)
        self.note = clustering.sampling_note(len(self.positions))
        rare = groups.sizes[self.codes] * (10 * len(groups.names)) < len(groups.codes)
        area = marker_area(len(self.positions))
        self.areas = np.where(rare, max(area, 9), area)
        self.order = np.argsort(rare + np.random.default_rng(0).random(len(self.positions)))
        self.colors = groups.colors[self.codes]

    def draw(self, ax: Axes, paleness: float = 0.0) -> None:
        """Draw the rows, in their clusters' colours mixed with white."""
        colors = self.colors + paleness * (1 - self.colors)
        dots(ax, self.points[self.order], c=colors[self.order], s=self.areas[self.order])
        footnote(ax, self.note)


@plot_doc
def clusters(X: Any, model: Any, y_true: Any = None, *, features: Any = None, ax: Axes | None = None) -> Axes:
    """Draw the rows in the colours of their clusters, with the centres.

    Parameters
    ----------
    {X}
    model : fitted clusterer, or array-like of shape (n_samples,)
        Any estimator of gpuclust or scikit-learn, a pipeline that ends in one, or hashable labels. A model
        with ``predict`` also takes rows that it was not fitted on. The label −1 is drawn grey, as outliers.
    y_true : array-like of shape (n_samples,), optional
        Known classes. They are paired one to one with the clusters so that most rows agree, and the other
        rows are marked as misassigned.
    {features}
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
    clustering = Clustering(X, model)
    groups = clustering.groups
    listed = np.flatnonzero(groups.sizes)
    names = {code: groups.title(code) for code in listed[: MOST_IN_LEGEND + 1].tolist()}
    wrong = None
    if y_true is not None:
        classes = clustering.grouped(y_true, "y_true")
        partners = matched_classes(groups, classes)
        wrong = partners[groups.codes] != classes.codes
        for code in names:
            partner = classes.names[partners[code]] if partners[code] >= 0 else None
            if isinstance(partner, str) and code < groups.k and partner != names[code]:
                names[code] += f": {partner}"
    cloud = Cloud(clustering, features, None if wrong is None else 2 * groups.codes + wrong)

    ax = one_panel(ax)
    cloud.draw(ax)
    few = np.count_nonzero(listed < groups.k) <= MOST_IN_LEGEND
    entries = [
        (
            swatch(groups.colors[code]),
            f"{shortened(names.get(code, 'outliers'), 30)} ({groups.sizes[code]:,})",
        )
        for code in (listed if few else listed[listed >= groups.k]).tolist()
    ]
    if not few and groups.k <= len(PALETTE):
        _write_names(ax, cloud, groups)
    elif clustering.centers is not None:
        size = marker_area(len(clustering.centers) ** 2) * 4
        centers = cloud.plane.place(clustering.centers, spread=False)
        dots(ax, centers, s=size, c="white", linewidths=min(1, size / 30), label="centres", **_CENTER)
        entries.append((swatch("white", "X", markeredgecolor="black", markersize=8), "centres"))
    if wrong is not None:
        marked = wrong[cloud.positions]
        # Rings round a great many rows would blot out the clusters.
        weight = float(np.clip(12 / np.sqrt(marked.sum() + 1), 0.15, 1))
        ring: dict[str, Any] = {"facecolors": "none", "edgecolors": "black", "linewidths": weight}
        ring["alpha"] = min(1, 0.2 + 2 * weight)
        area = 2 * cloud.areas[marked] + 20 * weight**2
        dots(ax, cloud.points[marked], s=area, zorder=3, label="misassigned", **ring)
        count = np.count_nonzero(wrong)
        entries.append((swatch("black", markerfacecolor="none"), f"{count:,} misassigned"))
    legend(ax, entries)
    cloud.plane.label(ax)
    found = counted(np.count_nonzero(listed < groups.k), "cluster")
    ax.set_title(found if clustering.model is None else f"{clustering.name}: {found}")
    return ax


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
    cloud = Cloud(clustering, features)
    paths = cloud.plane.place(clustering.model.center_history_.astype(float))
    steps, k, n_iter = len(paths), paths.shape[1], clustering.model.n_iter_
    if cloud.plane.is_line:
        paths[..., 1] = np.linspace(0, n_iter, steps)[:, None]
        cloud.points[:, 1] *= n_iter

    ax = one_panel(ax)
    cloud.draw(ax, _PALENESS)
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
def flame_structure(X: Any, model: Any, *, features: Any = None, ax: Axes | None = None) -> Axes:
    """Draw FLAME's supporting objects and outliers over its clusters.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The rows that the model was fitted on. With ``metric="precomputed"``, any coordinates of those rows.
    model : FLAME
        A fitted model, or a `BestK` or pipeline that holds one.
    {features}
    {ax}

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    clustering = Clustering(X, model)
    clustering.require("support_indices_", "flame_structure", "supporting objects", "FLAME")
    if not clustering.is_training:
        raise ValueError(
            "Supporting objects and outliers are rows that FLAME was fitted on, but X is not those "
            f"{len(clustering.model.labels_):,} rows in their order. For other rows, use plot.clusters."
        )
    cloud, groups = Cloud(clustering, features), clustering.groups

    def placed(indices: Any, noun: str) -> tuple[np.ndarray, np.ndarray, str]:
        indices = to_host(indices)
        shown = indices[fair_sample(groups.codes[indices], _MOST_MARKS)]
        points = cloud.plane.place(clustering.rows(shown))
        if cloud.plane.is_line:  # a row that is drawn already keeps its height
            _, here, there = np.intersect1d(shown, cloud.positions, return_indices=True)
            points[here] = cloud.points[there]
        drawn = f"\n({len(shown):,} drawn)" if len(shown) < len(indices) else ""
        return points, groups.colors[groups.codes[shown]], counted(len(indices), noun) + drawn

    supports, colors, support_words = placed(clustering.model.support_indices_, "supporting object")
    outliers, _, outlier_words = placed(clustering.model.outlier_indices_, "outlier")
    ax = one_panel(ax)
    cloud.draw(ax, _PALENESS)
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


def _write_names(ax: Axes, cloud: Cloud, groups: Groups) -> None:
    """Write each cluster's name on its middlemost row, which is inside even a ring."""
    backing = {"boxstyle": "round,pad=0.12", "facecolor": "white", "edgecolor": "none", "alpha": 0.75}
    for code in np.unique(cloud.codes[cloud.codes < groups.k]).tolist():
        points = cloud.points[cloud.codes == code]
        offsets = np.abs(points - np.median(points, axis=0)) / (np.ptp(cloud.points, axis=0) + 1e-300)
        x, y = points[offsets.sum(axis=1).argmin()]
        name = shortened(groups.title(code), 16)
        ax.text(
            x,
            y,
            name,
            ha="center",
            va="center",
            fontsize="x-small",
            color="black",
            bbox=backing,
            zorder=5,
            **PLAIN,
        )
