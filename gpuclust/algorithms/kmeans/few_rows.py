"""Labels a few rows on the spot, which is quicker than starting a back end."""

import numpy as np
from scipy.spatial.distance import cdist

from gpuclust.backends.space import ROW_METRICS, Space
from gpuclust.host.screen import distance_rounding

_FEW_ROWS, _LITTLE_WORK = 4, 1 << 16


def clear_labels(rows: np.ndarray, centers: np.ndarray, metric: str) -> np.ndarray | None:
    """Return the labels that every back end would give; None for many rows, a close call or a fault."""
    (n, d), floor = rows.shape, 1e-150  # smaller distances have underflowed
    if (n > _FEW_ROWS and n * centers.size > _LITTLE_WORK) or rows.dtype.kind not in "biuf":
        return None
    if metric in ROW_METRICS:
        if (rows == (0 if metric == "cosine" else rows[:, :1])).all(axis=1).any():
            return None
        with np.errstate(invalid="ignore"):
            rows, floor = Space(np.dtype(float), d, metric).rows_to_working(rows), 1e-6 * d**0.5
    distances = cdist(rows, centers)
    labels = distances.argmin(axis=1).astype(np.int32)
    distances.sort(axis=1)
    clear = distances[:, 1:2] > distances[:, :1] * (1 + distance_rounding(d, np.float32)) + floor
    return labels if np.count_nonzero(clear) == n else None
