"""Writes each cluster's name on the cluster, clear of the other names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial.distance import cdist

from gpuclust.plot._groups import Groups
from gpuclust.plot._style import MOST_IN_LEGEND, PLAIN, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_NAMES = 100
"""More would cover the rows."""
_CANDIDATES = 200
_CELLS = 24
"""Along each axis, of the grid that tells where a cluster has the picture to itself."""
_MARK = 5
"""Half the side of a centre's mark, in points."""
_TURNS = np.exp(1j * np.pi * (0.25 + np.arange(8) / 4))
_BESIDE = np.concatenate([reach * np.c_[_TURNS.real, _TURNS.imag] for reach in np.arange(2.5, 16, 1.5)])
"""Other places, nearest first, in half-sides of the name."""


def write_names(ax: Axes, points: np.ndarray, codes: np.ndarray, groups: Groups, marks: Any = ()) -> None:
    """Name the largest clusters, each where its rows are densest and no name or one of `marks` is."""
    named = np.intersect1d(codes, np.arange(groups.k))
    named = np.sort(named[np.argsort(-groups.sizes[named], kind="stable")[:MOST_NAMES]])
    if not len(named):
        return
    low, span = points.min(axis=0), np.ptp(points, axis=0)
    span[span == 0] = 1
    # In points. Margins and a legend take their share only when the figure is laid out.
    room = 0.85 * np.array(ax.bbox.size) * 72 / ax.figure.dpi
    unit = (points - low) / span
    cells = (unit * (_CELLS - 1e-9)).astype(int) @ [_CELLS, 1]
    crowd = np.bincount(cells)
    size = 9 if len(named) <= MOST_IN_LEGEND else 7
    taken = np.array([[*((mark - low) / span * room), _MARK, _MARK] for mark in marks]).reshape(-1, 4)
    for code in named.tolist():
        name = shortened(groups.title(code), 16)
        half = size * np.array([0.34 * len(name) + 0.3, 0.75])
        rows = np.flatnonzero(codes == code)
        share = np.bincount(cells[rows], minlength=len(crowd)) / np.maximum(crowd, 1)
        rows = np.random.default_rng(0).permutation(rows)[:_CANDIDATES]
        rows = rows[np.argsort(-_density(unit[rows] * room) * np.sqrt(share[cells[rows]]), kind="stable")]
        own = unit[rows] * room
        # The denser half of the rows, and then places beside the best of them.
        inside = (len(rows) + 1) // 2
        places = np.r_[own[:inside], own[0] + _BESIDE * half]
        hides = (np.abs(places[:, None] - own) < half).all(axis=2).mean(axis=1) > 0.5
        clashes = (np.abs(places[:, None] - taken[:, :2]) < half + taken[:, 2:]).all(axis=2).any(axis=1)
        strays = ((places < -0.05 * room) | (places > 1.05 * room)).any(axis=1)
        best = int(np.argmin(4 * clashes + 2 * strays + hides))
        anchor = best if best < inside else 0
        taken = np.r_[taken, [[*places[best], *half]]]
        _write(ax, name, points[rows[anchor]], places[best] - own[anchor], groups.colors[code], size)


def _density(points: np.ndarray) -> np.ndarray:
    """Return a kernel density at the scale of the cluster, which peaks in the middle of an even one."""
    squares = cdist(points, points, "sqeuclidean")
    return np.exp(-2 * squares / (np.median(squares) or 1)).sum(axis=1)


def _write(ax: Axes, name: str, point: np.ndarray, offset: np.ndarray, color: np.ndarray, size: int) -> None:
    box = {"boxstyle": "round,pad=0.18", "facecolor": (1, 1, 1, 0.88), "edgecolor": color, "linewidth": 1.2}
    line = {"arrowstyle": "-", "color": "0.15", "linewidth": 0.6, "shrinkA": 0, "shrinkB": 1}
    ax.annotate(
        name,
        tuple(point),
        tuple(offset),
        textcoords="offset points",
        arrowprops=line if offset.any() else None,
        bbox=box,
        ha="center",
        va="center",
        color="black",
        fontsize=size,
        fontweight="bold",
        zorder=5,
        in_layout=False,
        **PLAIN,
    )
