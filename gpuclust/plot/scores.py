"""How good clusters are: the rows' silhouettes, and validity indices against k."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpuclust._selection_report import Report
from gpuclust.inputs.parameters import check_integer, check_option, is_auto
from gpuclust.metrics.pair_indices import silhouette_samples
from gpuclust.plot._clustering import Clustering, last_step
from gpuclust.plot._groups import fair_sample
from gpuclust.plot._style import (
    PALETTE,
    PLAIN,
    footnote,
    one_panel,
    panel_grid,
    plot_doc,
    shortened,
)
from gpuclust.selection import BestK

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SILHOUETTE_ROWS = 20_000
_SILHOUETTE_WORK = 1e10
"""Rows squared times features."""
_BAR_STEPS = 1_000
_NAMED_BARS = 30
_CURVE, _PICK = PALETTE[0], PALETTE[5]


@plot_doc
def silhouette(
    X: Any,
    labels: Any,
    *,
    metric: str | None = None,
    sample_size: int | str | None = "auto",
    ax: Axes | None = None,
) -> Axes:
    """Draw each cluster's sorted silhouettes, and their mean over all rows.

    Parameters
    ----------
    {X}
    labels : array-like of shape (n_samples,), or fitted clusterer
        Hashable labels, or a model as in `clusters`. −1 counts as a cluster.
    metric : str, optional
        As in `metrics.silhouette_samples`. By default the model's, or "euclidean" for labels.
    sample_size : int, "auto" or None, default="auto"
        The most rows to compare. "auto" is 20,000, or fewer above 25 features. None uses all rows. Bars and
        the mean are weighted by the clusters' full sizes.
    {ax}

    Returns
    -------
    matplotlib.axes.Axes
        The axes drawn on.
    """
    from matplotlib.collections import PolyCollection

    clustering = Clustering(X, labels, metric)
    groups, given = clustering.groups, clustering.metric == "precomputed"
    quick = int(
        np.clip((_SILHOUETTE_WORK / (1 if given else clustering.row_values)) ** 0.5, 500, _SILHOUETTE_ROWS)
    )
    size: Any = quick if is_auto(sample_size) else clustering.n_rows if sample_size is None else sample_size
    # One row of a larger cluster would pass for a singleton, and score 0.
    positions = fair_sample(groups.codes, check_integer("sample_size", size, 1), least=3)
    positions, rows = clustering.comparable_rows(positions)
    codes = groups.codes[positions]
    if given and len(positions) < clustering.n_rows == clustering.n_features:
        rows = rows[:, positions]
    backend = "numpy" if len(positions) <= quick else "auto"  # quicker than compiling
    values = silhouette_samples(rows, codes, metric=clustering.metric, backend=backend).astype(float)

    present = np.unique(codes)
    shares = groups.sizes[present] / groups.sizes[present].sum()
    heights = np.maximum(shares, min(0.03, 0.5 / len(present)))
    gap = min(0.015, 0.2 / len(present))
    tops = np.cumsum(heights + gap) - heights
    bars = np.split(values[np.lexsort((-values, codes))], np.bincount(codes)[present].cumsum()[:-1])
    mean = sum(share * bar.mean() for share, bar in zip(shares, bars, strict=True))
    note = clustering.sampling_note(len(positions))

    ax = one_panel(ax)
    outlines = [_outline(*parts) for parts in zip(bars, tops, heights, strict=True)]
    ax.add_collection(PolyCollection(outlines, facecolors=groups.colors[present], linewidths=0))
    ax.axvline(0, color="0.6", linewidth=0.6)
    ax.axvline(mean, color="black", linestyle="--", linewidth=1.2, label="mean")
    named = slice(None, None, -(-len(present) // _NAMED_BARS))
    names = [shortened(groups.title(code), 24) for code in present[named]]
    ax.set_yticks(
        (tops + heights / 2)[named], names, fontsize="small" if len(names) <= 15 else "x-small", **PLAIN
    )
    reach = min(1, 3 * np.abs(values).max()) or 1  # the silhouettes of text are all near 0
    ax.set(
        xlim=(min(values.min() - 0.03 * reach, -0.1 * reach), reach),
        ylim=(tops[-1] + heights[-1] + (0.04 if note else gap), 0),
        ylabel="cluster",
    )
    remarks = [
        *(remark for remark in clustering.remarks if remark.startswith("after")),
        *["missing cells drawn from similar rows"] * clustering.is_gapped,
        f"{clustering.metric} distance",
    ]
    ax.set(xlabel=f"silhouette ({', '.join(remarks)})", title=f"Mean silhouette {mean:.3f} (dashed)")
    footnote(ax, note)
    return ax


def _outline(bar: np.ndarray, top: float, height: float) -> np.ndarray:
    """Return the polygon of descending silhouettes, as steps."""
    steps = bar[np.linspace(0, len(bar) - 1, min(len(bar), _BAR_STEPS)).round().astype(int)]
    return np.c_[np.r_[0, steps.repeat(2), 0], np.linspace(top, top + height, len(steps) + 1).repeat(2)]


def best_k(search: Any, *, index: str | None = None, ax: Axes | None = None) -> Figure | Axes:
    """Draw each recorded score against k, with its own pick ringed and the chosen k dashed.

    Parameters
    ----------
    search : BestK
        A fitted search, or a pipeline that ends in one.
    index : str, optional
        Draw only this column of ``search.scores_``.
    ax : matplotlib.axes.Axes, optional
        Draw one panel here: `index`, or else the column that decided.

    Returns
    -------
    matplotlib.figure.Figure or matplotlib.axes.Axes
        The figure of all panels, or the axes of one if `index` or `ax` is given.
    """
    search = last_step(search)[0]
    if not isinstance(search, BestK):
        raise TypeError(
            f"plot.best_k draws the scores of a search, but got {type(search).__name__}. "
            "Pass a fitted BestK, such as BestK(estimator).fit(X)."
        )
    check_is_fitted(search)
    if not len(search.scores_["k"]):
        raise ValueError("The search has no scores to draw, as no k gave k distinct clusters.")
    names = [name for name in search.scores_ if name not in ("k", "gap_error")]
    heading = f"k = {search.best_k_}" + ("" if search.has_structure_ else ", in one continuous cloud")
    if index is not None or ax is not None:
        name = check_option("index", search.index_ if index is None else index, names)
        ax = one_panel(ax)
        _draw_curve(ax, search, name)
        ax.set_ylabel(ax.get_title())
        ax.set_title(f"BestK: {heading}")
        return ax
    figure, panels = panel_grid(len(names))
    for panel, name in zip(
        panels, sorted(names, key=lambda name: (name != search.index_, name == "objective")), strict=True
    ):
        _draw_curve(panel, search, name)
    report = Report.of(search)
    figure.suptitle(
        report.heading
        + (
            ""
            if search.has_structure_
            else "\nThe rows form one continuous cloud, which these clusters slice."
        )
    )
    figure.supxlabel(f"Rings mark each score's own pick. {report.footnotes[0]}", fontsize="small")
    return figure


def _draw_curve(ax: Axes, search: BestK, name: str) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

    ks, values = search.scores_["k"], search.scores_[name]
    values = np.where(np.isfinite(values), values, np.nan)
    pick = search.suggestions_["elbow" if name == "objective" else name]
    title, best = Report.of(search).header[list(search.scores_).index(name)]
    ax.axvline(search.best_k_, color="0.4", linestyle="--", linewidth=1, label="chosen")
    ax.plot(ks, values, color=_CURVE, marker="o", markersize=3.5, label=name)
    if name == "gap":
        error = search.scores_["gap_error"]
        ax.fill_between(ks, values - error, values + error, color=_CURVE, alpha=0.2, linewidth=0)
    ring: dict[str, Any] = {"markersize": 11, "markerfacecolor": "none", "markeredgewidth": 2}
    ax.plot(ks[ks == pick], values[ks == pick], "o", color=_PICK, label="pick", **ring)
    ax.set_title(f"{title}: {best} at {pick}", fontsize="medium")
    ax.set_xlabel("k")
    ax.margins(y=0.08)
    # A block search tries k more sparsely as it grows.
    if ks[-1] > 20 * ks[0] and np.median(ks) < ks[-1] / 3:
        ax.set_xscale("log")
        ax.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)),
            major_formatter=ScalarFormatter(),
            minor_formatter=NullFormatter(),
        )
    else:
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
