"""Colours, figures, legends and plain text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuclust.metrics._shared import documented

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Six of Okabe and Ito's colours. Each later one is far in Oklab from all before it and from grey, and stays
# apart in simulated protanopia, deuteranopia and tritanopia. Small dark dots all look black, so the first
# twelve have only one dark colour. None is pale, which marks misassigned rows.
_PALETTE = """
0072b2 e69f00 009e73 cc79a7 56b4e9 d55e00 640016 7a16c8 37f464 e9004e 8564ff 904364 00217a
0000ff 004e00 a6e9a6 ffbcff e900ff dede00 596437 90006f 7abc59 c837bc 004eff 373737 ff437a
a60b21 de6fff 00c800 ffa685 00dec8 434390 599000 3700a6 6f6f9b 908559 4e0059 f4c859 ff6f4e
7a43c8 9b4e0b 007a2c c80085 9085de 004e6f 7a2100 ff90f4 64214e b16464 ff43d3 1621d3 bc00d3
ff90b1 9000ff 4e909b 64b190 9bd32c c84e85 640090 ff6fc8 f44337 6f4337 004eb1 216464
"""
PALETTE = np.frombuffer(bytes.fromhex(_PALETTE), np.uint8).reshape(-1, 3) / 255
GREY = (0.6, 0.6, 0.6)
"""Of outliers."""
FADED = (0.92, 0.92, 0.92)
"""Of no membership."""
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties that keep ``$`` and ``_`` as they are."""
MOST_IN_LEGEND = 12

plot_doc = documented(
    X="""X : array-like of shape (n_samples, n_features)
    An array, memmap, list, frame, device array or Dask array. Of many rows, a seeded sample is drawn that
    holds every cluster.""",
    features="""features : list of one or two column names or positions, optional
    The columns to draw. With a pipeline, those of X are drawn in their own units. By default, the rows
    are drawn as the clusterer sees them, and more than two columns are projected onto two principal
    components.""",
    embedding="""embedding : array-like of shape (n_samples, 2), optional
    Where to draw each row of X, such as a UMAP or t-SNE of wide rows. A frame's columns name the axes.""",
    clusters="""clusters : list of int, optional
    The clusters to show. By default all, or the 36 largest of more than 50.""",
    ax="""ax : matplotlib.axes.Axes, optional
    Where to draw. By default, a new figure.""",
)


def shortened(name: Any, most: int = 60) -> str:
    """Return a user's name as one line of at most `most` characters."""
    text = " ".join(str(name).splitlines())
    return text if len(text) <= most else f"{text[: most // 2]}…{text[most // 2 + 1 - most :]}"


def counted(count: Any, noun: str) -> str:
    """Return, for example, "1 row" or "1,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def one_panel(ax: Axes | None, inches: tuple[float, float] = (7.2, 4.8)) -> Axes:
    """Return the user's axes, or those of a new figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(figsize=inches, layout="constrained").add_subplot()


def panel_grid(count: int) -> tuple[Figure, list[Axes]]:
    """Return a new figure with `count` panels, in rows that leave few places empty."""
    from matplotlib import pyplot

    square = count if count <= 3 else math.ceil(math.sqrt(count))
    columns = min(range(square, square + 3), key=lambda columns: -count % columns + columns / 2)
    rows = -(-count // columns)
    width = min(3.2 if count > 1 else 5.0, 13 / columns)
    figure = pyplot.figure(figsize=(columns * width + 1, rows * width * 0.8 + 0.7), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    return figure, [figure.add_subplot(grid[number]) for number in range(count)]


def marker_area(n_points: int) -> float:
    """Return the area, in square points, at which that many markers neither merge nor vanish."""
    return float(np.clip(400 / n_points**0.55, 1.5, 26))


def dots(ax: Axes, points: np.ndarray, **style: Any) -> Any:
    """Draw rows. Vector files get a bitmap of many, so that they stay small."""
    style = {"s": marker_area(max(len(points), 1)), "linewidths": 0} | style
    return ax.scatter(points[:, 0], points[:, 1], rasterized=len(points) > 5000, **style)


def swatch(color: Any, marker: str = "o", linestyle: Any = "none", **style: Any) -> Artist:
    """Return a legend's symbol."""
    from matplotlib.lines import Line2D

    return Line2D([], [], color=color, marker=marker, linestyle=linestyle, **style)


def legend(ax: Axes, entries: Sequence[tuple[Artist, str]], title: str | None = None) -> None:
    """Add a legend: beside the axes if the figure's layout makes room for it, and otherwise inside."""
    if not entries:
        return
    beside = ax.figure.figure.get_layout_engine() is not None
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    # Texts are set afterwards, as Matplotlib drops those that begin with an underscore.
    box = ax.legend(
        [symbol for symbol, _ in entries],
        ["-"] * len(entries),
        fontsize="small",
        handletextpad=0.4,
        title=title,
        title_fontsize="small",
        alignment="left",
        **place if beside else {"borderaxespad": 1.4},  # clear of the footnote
    )
    for text, (_, words) in zip(box.get_texts(), entries, strict=True):
        text.set(text=words, **PLAIN)


def footnote(ax: Axes, words: str) -> None:
    """Write a remark in the corner."""
    if words:
        backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
        style: dict[str, Any] = {"ha": "right", "va": "bottom", "color": "0.3", "fontsize": "x-small"}
        ax.text(0.995, 0.006, words, transform=ax.transAxes, bbox=backing, zorder=4.5, **style)
