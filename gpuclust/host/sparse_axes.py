"""The principal axes of sparse rows, which are centred without being made dense."""

from typing import Any

import numpy as np
from scipy.linalg import qr

from gpuclust.host.blas import serial_blas
from gpuclust.host.sparse_distances import on_used_columns

_SPARE_AXES, _POWER_STEPS = 10, 4
"""scikit-learn's defaults for a randomised SVD. Text has a flat spectrum, so fewer steps would not do."""


class SparseAxes:
    """Up to `count` leading axes, by a randomised SVD (Halko, Martinsson and Tropp, 2011)."""

    def __init__(self, rows: Any, count: int, rng: np.random.Generator) -> None:
        self.columns, (rows,) = on_used_columns(rows)
        unit = np.abs(rows.data).max(initial=0) or 1.0  # squares of any units then fit
        rows = rows.astype(np.float64) / unit
        mean, basis = rows.mean(axis=0), rng.standard_normal((rows.shape[0], count + _SPARE_AXES))

        def spanned(basis: np.ndarray) -> np.ndarray:
            return rows.T @ (basis - basis.mean(axis=0))

        with serial_blas():
            for _ in range(_POWER_STEPS):
                images = rows @ spanned(basis)
                basis = qr(images - images.mean(axis=0), mode="economic")[0]
            axes, lengths, _ = np.linalg.svd(spanned(basis), full_matrices=False)
        self.axes, self.mean = axes[:, :count].copy(), mean * unit
        total = np.square(rows.data).sum() - rows.shape[0] * np.square(mean).sum()
        self.variance = float(total * unit**2 / rows.shape[0])
        """The rows' mean squared distance from their mean."""
        self.shares = lengths[:count] ** 2 / (total if total > 0 else np.inf)
        """Each axis's share of that."""

    def apply(self, rows: Any) -> np.ndarray:
        """Return the coordinates of sparse rows, or of dense points with features on the last axis."""
        with serial_blas():
            return rows[..., self.columns] @ self.axes - self.mean @ self.axes
