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

# Six of Okabe and Ito's colours. Each later one is far in CIELAB from all before it, and from grey, in
# normal vision and in simulated protanopia, deuteranopia and tritanopia.
_PALETTE = """
0072b2 e69f00 009e73 cc79a7 56b4e9 d55e00 212194 632108 d6c57b 4a295a de214a 8c84ff 8400ff
8c1942 a5dead a5008c 8429ce 10ef4a bd0000 3adeef 845a6b 5a6b3a e67b52 e600bd 6363ff 2119ce
004231 738cde deadc5 ad428c ef6373 e6ad8c 316308 5a0873 ce9c3a e673c5 7b3a63 9cbda5 bd08ef
ad7331 9c735a 634229 1942a5 ffb5ef adc55a a552de f794ff efc542 9cad63 0000f7 ff528c 9c42a5
ce4284 4a00ad 738c00 c58cff 632973 52ce8c c55ace 846329 bd195a 524a8c 84a5ce a56ba5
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
    The columns to draw. By default, more than two are projected onto two principal components.""",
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


def one_panel(ax: Axes | None) -> Axes:
    """Return the user's axes, or those of a new figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(figsize=(7.2, 4.8), layout="constrained").add_subplot()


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


def legend(ax: Axes, entries: Sequence[tuple[Artist, str]]) -> None:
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
