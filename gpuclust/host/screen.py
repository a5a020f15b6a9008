"""The one floating-point screen: squared distances estimated by a matrix product, with an error bound.

Rows are taken about a middle. For a candidate p and a query q at squared distance D, the estimate
‖p‖² + ‖q‖² − 2 p·q errs by at most r (‖p‖² + ‖q‖²). Here r covers half a unit in the last place for each of
the d terms of a squared length, a unit for each of the d + 2 terms of the product, and the centring.
As ‖p‖² ≤ 2 ‖q‖² + 2 D, the error is also at most r (3 ‖q‖² + 2 D), whatever the candidate.
"""

from typing import Any, NamedTuple

import numpy as np

_MEASURED_VALUES = 1 << 16
"""Values in one batch of rechecked pairs, so that the temporaries stay in cache."""


def distance_rounding(n_features: int, dtype: Any) -> float:
    """Return a bound on the relative error of a squared distance that is summed directly in `dtype`."""
    return (n_features + 8) * float(np.finfo(dtype).eps)


def squared_norms(rows: np.ndarray) -> np.ndarray:
    """Return each row's squared length."""
    return np.einsum("ij,ij->i", rows, rows)


def paired_squares(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the squared distance from each row of `left` to the same row of `right`."""
    return squared_norms(left - right)


def rough_middle(rows: np.ndarray) -> np.ndarray:
    """Return a point amid the rows, in their dtype, without reading them all."""
    with np.errstate(all="ignore"):  # rows that are not finite become close calls
        some = rows[:: 1 + len(rows) // 64]
        return (np.add.reduce(some, 0, np.float64) / len(some)).astype(rows.dtype)


def recheck(left: np.ndarray, i: np.ndarray, right: np.ndarray, j: np.ndarray, dtype: Any) -> np.ndarray:
    """Return the squared distances of the pairs ``left[i]``, ``right[j]``, by direct differences."""
    squares, step = np.empty(len(i), dtype), 1 + _MEASURED_VALUES // left.shape[1]
    for at in range(0, len(i), step):
        ours, theirs = left.take(i[at : at + step], axis=0), right.take(j[at : at + step], axis=0)
        gaps = ours.astype(dtype, copy=False)
        squares[at : at + step] = squared_norms(np.subtract(gaps, theirs, out=gaps))
    return squares


class Screen:
    """``candidates(a) @ queries(b).T`` estimates the squared distances times ``scale**2``, in `dtype`."""

    def __init__(self, middle: np.ndarray, dtype: Any, scale: float = 1.0) -> None:
        self.middle, self.dtype, self.scale = middle, dtype, scale
        self.rounding = 1.5 * distance_rounding(len(middle), dtype)
        self._underflow = float(np.finfo(dtype).tiny / np.finfo(dtype).eps)

    def queries(self, rows: np.ndarray, order: Any = "C") -> np.ndarray:
        """Return each row q about the middle, followed by 1 and ‖q‖²."""
        lifted = np.empty((len(rows), len(self.middle) + 2), self.dtype, order)
        if self.scale == 1:
            np.subtract(rows, self.middle, out=lifted[:, :-2])
        else:
            np.multiply(rows - self.middle, self.scale, out=lifted[:, :-2], casting="same_kind")
        lifted[:, -2], lifted[:, -1] = 1, squared_norms(lifted[:, :-2])
        return lifted

    def candidates(self, rows: np.ndarray) -> np.ndarray:
        """Return −2 p for each row p about the middle, followed by ‖p‖² and 1."""
        lifted = self.queries(rows)
        lifted[:, :-2] *= -2
        lifted[:, -2], lifted[:, -1] = lifted[:, -1], 1
        return lifted

    def slack(self, queries: np.ndarray) -> np.ndarray:
        """Return the part of the error that does not shrink with the distance, for each of `queries`."""
        return 3 * self.rounding * queries[:, -1] + self._underflow

    def cutoff(self, estimates: np.ndarray, slack: np.ndarray) -> np.ndarray:
        """Return the estimate above which a candidate is surely farther than one with these `estimates`."""
        return (estimates + slack) * ((1 + 2 * self.rounding) / (1 - 2 * self.rounding)) + slack


class Lifted(NamedTuple):
    """Rows as the queries of a screen."""

    screen: Screen
    queries: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, middle: np.ndarray, dtype: Any, scale: float = 1.0) -> "Lifted":
        """Lift rows about a middle. Narrow ones lie column by column, which NumPy fills faster."""
        screen = Screen(middle, dtype, scale)
        return cls(screen, screen.queries(rows, "F" if rows.shape[1] < 16 else "C"))
