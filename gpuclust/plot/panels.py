"""A panel for each cluster: memberships, and profiles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import issparse

from gpuclust.inputs.parameters import check_integer, check_real
from gpuclust.plot._cloud import Cloud
from gpuclust.plot._clustering import Clustering
from gpuclust.plot._columns import listed
from gpuclust.plot._groups import UNLABELLED, Groups, sample_groups
from gpuclust.plot._plane import seen_column
from gpuclust.plot._style import (
    FADED,
    MOST_IN_LEGEND,
    PLAIN,
    counted,
    dots,
    footnote,
    legend,
    panel_grid,
    plot_doc,
    shortened,
    swatch,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure

_DARK = (0.2, 0.2, 0.2)
_MOST_PANELS = 50
_LARGEST_PANELS = 36
_ROOMY_PANELS = 16
_FIGURE_POINTS = 100_000
_FIGURE_SEGMENTS = 200_000
_MOST_MEMBERSHIPS = 1 << 23
_PANEL_LINES = 300
_MOST_VALUES_WRITTEN = 13
"""Columns across a panel that leave room for a number at each."""


@plot_doc
def memberships(
    X: Any,
    model: Any,
    *,
    clusters: Any = None,
    features: Any = None,
    embedding: Any = None,
    ax: Axes | None = None,
) -> Figure | Axes:
    """Draw a panel for each cluster, in which the rows' colour fades with their membership.

    Parameters
    ----------
    {X}
    model : FuzzyCMeans or FLAME
        A fitted model with ``predict_proba``, or a `BestK` or pipeline that holds one.
    {clusters}
    {features}
    {embedding}
    ax : matplotlib.axes.Axes, optional
        Draw one panel here instead, with each row in the colour of its strongest cluster.

    Returns
    -------
    matplotlib.figure.Figure or matplotlib.axes.Axes
        The new figure, or `ax`. With one feature, the height is the membership.
    """
    clustering = Clustering.of_points(X, model, features, embedding)
    clustering.require("predict_proba", "memberships", "memberships", "FuzzyCMeans or FLAME")
    groups = clustering.groups
    shown = _chosen(groups, clusters, limited=ax is None)
    # The clusters that are not shown are only a backdrop, so they share one part of the sample.
    parts = np.zeros(len(groups.names), np.int32)
    parts[shown] = np.arange(1, len(shown) + 1)
    most = _FIGURE_POINTS // len(shown) if ax is None else _MOST_MEMBERSHIPS // len(groups.names)
    cloud = Cloud(clustering, features, embedding, parts[groups.codes], max(2_000, most))
    shares = clustering.memberships(cloud.positions)[:, shown]
    if ax is not None:
        return _overlay_memberships(ax, clustering, cloud, shown, shares)

    figure, panels = panel_grid(len(shown))
    shrink = min(1.0, 0.3 + 2 / len(shown))
    for panel, code, share in zip(panels, shown, _dense(shares).T, strict=True):
        order = np.argsort(share, kind="stable")
        points = np.c_[cloud.points[:, 0], share] if cloud.plane.is_line else cloud.points
        fading = _fading(groups.colors[code] if code < groups.k else _DARK)
        dots(panel, points[order], c=share[order], s=shrink * cloud.areas[order], cmap=fading, vmin=0, vmax=1)
        cloud.plane.name_categories(panel)
    axis_titles = cloud.plane.titles[0], cloud.plane.y_title("membership")
    _finish(figure, panels, groups, shown, axis_titles, [cloud.plane.caption, cloud.note])
    _membership_bar(figure, panels, fading if len(shown) == 1 else _fading(_DARK))
    return figure


@plot_doc
def profiles(
    X: Any,
    model: Any,
    *,
    clusters: Any = None,
    features: Any = None,
    min_membership: float = 0.0,
    ax: Axes | None = None,
) -> Figure | Axes:
    """Draw each cluster's rows as lines across the columns, with its centre in black, as Mfuzz does.

    A row appears in the panel of its strongest cluster, coloured by its membership if the model is fuzzy.
    A panel holds up to 300 rows. Under ``metric="correlation"`` the rows are standardised.
    A missing cell is a break in its row's line. With a pipeline, the lines are the transformed rows, and
    numbers along the centre give its values in the units of X.

    Parameters
    ----------
    {X}
    model : fitted clusterer, or array-like of shape (n_samples,)
        As in `clusters`. Where it has no centres, the black line is the mean of a sample of the cluster.
    {clusters}
    features : list of column names or positions, optional
        The columns to draw, in this order, such as the top words of a text. By default all.
    min_membership : float, default=0.0
        Leave out the rows of a lower membership.
    ax : matplotlib.axes.Axes, optional
        Draw one panel here instead, with each cluster in its own colour.

    Returns
    -------
    matplotlib.figure.Figure or matplotlib.axes.Axes
        The new figure, or `ax`.
    """
    from matplotlib import colormaps
    from matplotlib.collections import LineCollection
    from matplotlib.colors import ListedColormap

    check_real("min_membership", min_membership, 0, 1)
    clustering = Clustering(X, model)
    if min_membership:
        clustering.require("predict_proba", "profiles", "by min_membership from memberships", "fuzzy model")
    groups, fuzzy = clustering.groups, hasattr(clustering.model, "predict_proba")
    drawn, names = np.arange(clustering.n_features), clustering.columns
    if features is not None:
        drawn = np.array([seen_column(clustering, feature) for feature in listed(features)])
        check_integer("the length of features", len(drawn), 1)
        names = [at if names is None else names[at] for at in drawn]
    d = len(drawn)
    shown = _chosen(groups, clusters)
    if clusters is None and groups.rest == UNLABELLED:  # rows with nothing to compare have no profile
        shown = [code for code in shown if code < groups.k]
    quotas = np.zeros(len(groups.names), int)
    quotas[shown] = max(20, min(clustering.most_rows // len(shown), 10 * _PANEL_LINES))
    positions = sample_groups(groups.codes, quotas)
    rows, codes = clustering.rows(positions, with_gaps=True), groups.codes[positions]
    strengths = np.ones(len(codes))
    if fuzzy and len(codes):
        strengths = np.asarray(clustering.memberships(positions)[np.arange(len(codes)), codes]).ravel()
    most_lines = int(np.clip(_FIGURE_SEGMENTS // (d * len(shown)), 5, _PANEL_LINES))

    figure, panels = panel_grid(len(shown)) if ax is None else (None, [ax] * len(shown))
    by_membership = ListedColormap(colormaps["plasma"](np.linspace(0.97, 0.25, 256)))  # never near black
    # A line needs two ends, so a single feature becomes a short level dash.
    xs, columns = (np.arange(d), drawn) if d > 1 else (np.array([-0.4, 0.4]), drawn[[0, 0]])
    written = ax is None and len(shown) <= _ROOMY_PANELS and d <= _MOST_VALUES_WRITTEN and len(positions)
    own_units = {
        at: undo
        for column, at in clustering.descendants.items()
        if written and at in drawn and (undo := clustering.to_own_units(column, positions))
    }
    for panel, code in zip(panels, shown, strict=True):
        own = np.flatnonzero(codes == code)
        strong = np.random.default_rng(0).permutation(own[strengths[own] >= min_membership])[:most_lines]
        strong = strong[np.argsort(strengths[strong], kind="stable")]
        lines = LineCollection(
            list(np.stack(np.broadcast_arrays(xs, _dense(rows[strong][:, columns])), axis=-1))
        )
        if fuzzy and ax is None:
            lines.set(array=strengths[strong], cmap=by_membership, clim=(0, 1), linewidth=0.6, alpha=0.8)
        else:
            opacity = np.clip(3 / max(len(strong), 1) ** 0.5, 0.15, 0.8) * strengths[strong]
            lines.set(color=np.c_[np.tile(groups.colors[code], (len(strong), 1)), opacity], linewidth=0.7)
        panel.add_collection(lines)
        if clustering.centers is not None or len(own):
            known = clustering.centers is not None and code < groups.k
            center = clustering.centers[code] if known else rows[own].mean(axis=0)  # type: ignore[index]
            _center_line(panel, xs, center[columns], "black" if ax is None else 0.7 * groups.colors[code])
            for x in np.flatnonzero(np.isin(drawn, list(own_units))).tolist():
                _write_value(panel, x, center[drawn[x]], float(own_units[drawn[x]](center)), d)
        panel.autoscale_view()

    y_title = f"value ({', '.join(clustering.remarks)})" if clustering.remarks else "value"
    x_title = "" if clustering.columns else "feature"
    note = f"up to {most_lines} rows of each cluster drawn" if groups.sizes[shown].max() > most_lines else ""
    if figure is None:
        footnote(panels[0], note)
        _name_columns(panels[0], names, 16 if features is None else 24)
        panels[0].set(xlabel=x_title, ylabel=y_title)
        legend(panels[0], _entries(groups, shown))
        return panels[0]
    units = "numbers give the centre in the columns' own units" * bool(own_units)
    for panel in _finish(figure, panels, groups, shown, (x_title, y_title), [note, units]):
        room = _name_columns(
            panel, names, 24 if features is not None else 16 if len(shown) <= _ROOMY_PANELS else 6
        )
    figure.set_figheight(figure.get_figheight() + room)
    if fuzzy:
        _membership_bar(figure, panels, by_membership)
    return figure


def _chosen(groups: Groups, clusters: Any, limited: bool = True) -> list[int]:
    """Return the codes of the clusters to show."""
    if clusters is None:
        if groups.k > _MOST_PANELS and limited:
            return sorted(np.argsort(-groups.sizes[: groups.k], kind="stable")[:_LARGEST_PANELS].tolist())
        return list(range(len(groups.names)))
    code_of = {name: code for code, name in enumerate(groups.names)}
    asked = listed(clusters)
    check_integer("the length of clusters", len(asked), 1, 2 * _MOST_PANELS)
    for name in asked:
        if name not in code_of:
            raise ValueError(
                f"clusters names {name!r}, but none of the {groups.k:,} clusters has that label."
            )
    return [code_of[name] for name in asked]


def _dense(shares: Any) -> np.ndarray:
    return shares.toarray() if issparse(shares) else shares


def _fading(color: Any) -> Colormap:
    from matplotlib.colors import LinearSegmentedColormap

    return LinearSegmentedColormap.from_list("membership", [FADED, color])


def _entries(groups: Groups, shown: list[int]) -> list[Any]:
    codes = shown if len(shown) <= MOST_IN_LEGEND + 1 else []
    return [(swatch(groups.colors[code]), shortened(groups.title(code), 30)) for code in codes]


def _overlay_memberships(
    ax: Axes, clustering: Clustering, cloud: Cloud, shown: list[int], shares: Any
) -> Axes:
    strongest = np.asarray(shares.argmax(axis=1)).ravel()
    share = np.asarray(shares[np.arange(len(strongest)), strongest]).ravel()
    # The strongest of a few memberships is never small, so the fading starts from an equal share.
    equal = 1 / clustering.groups.k if len(shown) >= clustering.groups.k > 1 else 0
    depth = np.clip((share - equal) / (1 - equal), 0, 1)[:, None]
    colors = depth * clustering.groups.colors[shown][strongest] + (1 - depth) * FADED
    if cloud.plane.is_line:
        cloud.points[:, 1] = share
    cloud.colors = colors.clip(0, 1)
    cloud.draw(ax)
    cloud.caption(ax, shown)
    cloud.plane.label(ax, "membership")
    legend(ax, _entries(clustering.groups, shown))
    ax.set_title(f"{clustering.name}: colour fades with membership")
    return ax


def _finish(
    figure: Figure, panels: list[Axes], groups: Groups, shown: list[int], axis_titles: Any, notes: list[str]
) -> list[Axes]:
    """Title the panels and give them one scale, with ticks on the outer ones. Return each column's lowest."""
    columns, roomy = panels[0].get_gridspec().ncols, len(shown) <= _ROOMY_PANELS  # type: ignore[union-attr]
    corners = np.concatenate([panel.dataLim.get_points() for panel in panels])
    for number, (panel, code) in enumerate(zip(panels, shown, strict=True)):
        panel.update_datalim(corners)
        panel.autoscale_view()
        name, size = shortened(groups.title(code), 16), counted(groups.sizes[code], "row")
        title = f"{'Cluster ' * (roomy and code < groups.k)}{name} ({size})"
        # A given height spares Matplotlib from measuring every panel to place its title.
        panel.set_title(title, fontsize="medium" if roomy else "x-small", y=1, **PLAIN)
        panel.tick_params(labelsize="small")
        panel.yaxis.set_visible(number % columns == 0)
        panel.xaxis.set_visible(number >= len(panels) - columns)
        # Names under a panel of a higher row hang into the empty place below it.
        panel.xaxis.set_in_layout(number // columns == (len(panels) - 1) // columns)
        if roomy:
            panel.set_xlabel(axis_titles[0], fontsize="small", **PLAIN)
            panel.set_ylabel(axis_titles[1], fontsize="small", **PLAIN)
    if not roomy:
        figure.supylabel(axis_titles[1], fontsize="small", **PLAIN)
    part = f"{len(shown)} of {groups.k:,} clusters" * (len(shown) < groups.k)
    lines = [axis_titles[0] * (not roomy), "; ".join(filter(None, [*notes, part]))]
    if any(lines):
        figure.supxlabel("\n".join(filter(None, lines)), fontsize="small", **PLAIN)
    return panels[-columns:]


def _membership_bar(figure: Figure, panels: list[Axes], colormap: Colormap) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    rows = panels[0].get_gridspec().nrows  # type: ignore[union-attr]
    scale = ScalarMappable(Normalize(0, 1), colormap)
    figure.colorbar(scale, ax=panels, label="membership", shrink=min(1, 1.5 / rows), pad=0.015)


def _center_line(panel: Axes, xs: np.ndarray, values: np.ndarray, color: Any) -> None:
    from matplotlib.patheffects import withStroke

    wide = len(xs) > 100
    halo = [] if wide else [withStroke(linewidth=3.4, foreground="white")]
    panel.plot(xs, values, color=color, linewidth=0.5 if wide else 1.8, path_effects=halo, zorder=3)


def _write_value(panel: Axes, column: int, height: float, value: float, d: int) -> None:
    """Write a number at a corner of the centre's line. Many stand upright, to stay apart."""
    if np.isfinite(height):
        text = f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
        backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 0.8}
        style: dict[str, Any] = {"ha": "center", "va": "bottom", "color": "black", "fontsize": "x-small"}
        style["rotation"] = 90 * (d > 7)
        panel.annotate(text, (column, height), (0, 5), textcoords="offset points", bbox=backing, **style)


def _name_columns(panel: Axes, columns: list[Any] | None, most: int) -> float:
    """Put up to `most` columns' names under a panel, and return the inches that upright ones take."""
    if columns is None:
        panel.locator_params(axis="x", integer=True, min_n_ticks=1)
        return 0
    ticks = range(0, len(columns), -(-len(columns) // most))
    names = [shortened(columns[tick], 24) for tick in ticks]
    longest = max(map(len, names))
    crowded = len(names) * (longest + 1) > 2.2 * min(most, 16)
    panel.set_xticks(ticks, names, rotation=90 if crowded else 0, fontsize="small", **PLAIN)
    return 0.06 * longest * crowded
