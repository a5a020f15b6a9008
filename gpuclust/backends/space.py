"""The map from users' values to the working values that steps compute on."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

ROW_METRICS = ("cosine", "correlation")
"""Metrics that are Euclidean once each row is normalised."""

TINY = 2.0**-39
"""Two float32 rows that are smaller than this can differ by an amount whose square underflows."""

# Magnitudes between these powers of two square and sum without leaving the dtype's range.
_SAFE_EXPONENTS = {4: (-8, 48), 8: (-100, 100)}
_TARGET_EXPONENT = 48
# A column this many times farther from zero than the data is wide leaves its centres few useful bits.
_FAR_OFFSET = 64.0


class Distance(IntEnum):
    """How a pair of working rows becomes a number."""

    EUCLIDEAN = 0
    SQUARED = 1
    MANHATTAN = 2


def working_dtype(dtype: Any) -> np.dtype:
    """Return float32 for the types that it holds exactly, else float64."""
    narrow = dtype.itemsize <= 2 or (dtype.kind == "f" and dtype.itemsize == 4)
    return np.dtype(np.float32 if narrow else np.float64)


def surely_kept(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return which of some tables need no origin, and are not too small to do without a scale.

    The arguments are their (tables, d) means and their features' mean variances.
    """
    least_width = np.sqrt(variances)  # half the widest column's range is no less
    near = np.abs(means).max(axis=1) < _FAR_OFFSET * least_width
    return near & (least_width > 2.0 ** _SAFE_EXPONENTS[means.itemsize][0])


@dataclass(frozen=True, eq=False)
class Space:
    """Working values are ``(x - origin) * scale``, or normalised rows under a row metric.

    Both steps are exact: the scale is a power of two, and a column has an origin only when all its
    values lie within a factor of two of it. Cosine rows have length 1. Correlation rows have mean 0
    and sample variance 1. Either is worked out in float64 and rounded once.
    """

    dtype: np.dtype
    n_features: int
    metric: str = "euclidean"
    scale: float = 1.0
    origin: np.ndarray | None = field(default=None, repr=False)
    weight_unit: float = 1.0
    """A user's weight is this power of two times its working weight."""
    gapped: bool = False
    """Whether rows have missing cells, which stay NaN. A row metric then normalises the observed ones."""

    @classmethod
    def covering(
        cls,
        low: np.ndarray,
        high: np.ndarray,
        dtype: np.dtype,
        metric: str,
        weight_unit: float = 1.0,
        stretch: bool = False,
        gapped: bool = False,
    ) -> "Space":
        """Return the space for columns that span `low` to `high`. `stretch` makes room for tiny rows."""
        if metric in ROW_METRICS:
            return cls(dtype, len(low), metric, weight_unit=weight_unit, gapped=gapped)
        # No column is far if the one that reaches farthest is not, and that is usual.
        sizes, origin = np.maximum(-low, high), None
        size = sizes[farthest := sizes.argmax()]
        if size / (2 * _FAR_OFFSET) > high[farthest] / 2 - low[farthest] / 2:
            half_width = (high / 2 - low / 2).max()
            nearest_zero = np.minimum(np.maximum(low, 0.0), high)
            if (far := np.abs(nearest_zero) / (2 * _FAR_OFFSET) > half_width).any():
                # An origin that the working dtype holds keeps the differences within that dtype.
                held = np.clip(nearest_zero, np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)
                origin = np.where(far, held, 0.0).astype(np.float64)
                size = np.maximum(origin - low, high - origin).max()
        exponent = math.frexp(size)[1]
        least, most = _SAFE_EXPONENTS[dtype.itemsize]
        # Squared distances are scaled back by the square, which has to fit in a float64.
        target = 0 if metric == "sqeuclidean" and dtype == np.float64 else _TARGET_EXPONENT
        scale = 1.0 if least <= exponent <= most and not stretch else 2.0 ** min(target - exponent, 1000)
        return cls(dtype, len(low), metric, scale, origin, weight_unit, gapped)

    @property
    def keeps_values(self) -> bool:
        """Whether working values equal the user's, apart from their dtype."""
        return self.scale == 1.0 and self.origin is None and self.metric not in ROW_METRICS

    @property
    def keeps_units(self) -> bool:
        """Whether centres, weights and costs need no conversion."""
        return self.scale == self.weight_unit == 1 and self.origin is None

    @property
    def unit_centers(self) -> bool:
        """Whether centres are directions, to be kept at length 1."""
        return self.metric == "cosine"

    @property
    def distance(self) -> Distance:
        """The working distance that is proportional to the metric."""
        if self.metric == "manhattan":
            return Distance.MANHATTAN
        return Distance.EUCLIDEAN if self.metric == "euclidean" else Distance.SQUARED

    @property
    def distance_unit(self) -> float:
        """The factor from `distance` to the metric in the user's units."""
        if self.metric in ROW_METRICS:
            return 0.5 if self.metric == "cosine" else 0.5 / (self.n_features - 1)
        unit = self.length(self.length(1.0)) if self.metric == "sqeuclidean" else self.length(1.0)
        if math.isinf(unit):
            raise ValueError('Squared distances this large do not fit in float64. Use metric="euclidean".')
        return unit

    def length(self, working: Any) -> Any:
        """Convert a Euclidean distance to the user's units."""
        return working / self.scale

    def cost(self, working: Any) -> Any:
        """Convert a weighted sum of squared distances to the user's units."""
        if self.keeps_units:
            return working
        with np.errstate(over="ignore"):
            return working / self.scale / self.scale * self.weight_unit

    def rows_to_working(self, rows: np.ndarray) -> np.ndarray:
        """Return host rows as C-ordered working values, without a copy where none is needed."""
        if self.metric in ROW_METRICS:
            return self._normalised(rows)
        return self.centers_to_working(rows)

    def centers_to_working(self, centers: np.ndarray) -> np.ndarray:
        """Return fitted centres as working values. Under a row metric they are that already."""
        if self.scale == 1.0 and self.origin is None:
            centers = np.ascontiguousarray(centers, dtype=self.dtype)
            return centers if centers.flags.aligned else centers.copy()
        moved = np.array(centers, dtype=np.float64, order="C")
        if self.origin is not None:
            moved -= self.origin
        moved *= self.scale
        return moved.astype(self.dtype, copy=False)

    def centers_from_means(self, means: np.ndarray) -> np.ndarray:
        """Return float64 means of working rows as centres: in the working dtype, and of length 1 if due."""
        if self.unit_centers:
            means = means / np.maximum(np.linalg.norm(means, axis=1, keepdims=True), np.finfo(float).tiny)
        return means.astype(self.dtype)

    def centers_to_user(self, centers: np.ndarray) -> np.ndarray:
        """Return working centres in the user's units: as float64 if float32 is too coarse out there."""
        if self.keeps_units:
            return centers.astype(self.dtype)
        exact = centers.astype(np.float64) / self.scale
        if self.origin is None:
            return exact.astype(self.dtype)
        exact += self.origin
        rounded = exact.astype(self.dtype)
        return rounded if np.array_equal(rounded, exact) else exact

    def _normalised(self, rows: np.ndarray) -> np.ndarray:
        wide = np.array(rows, dtype=np.float64, order="C")
        if self.gapped:
            return self._normalised_with_gaps(wide)
        if rows.dtype.itemsize > 4:
            # Squares of narrower types always fit in float64.
            wide = np.ldexp(wide, -np.frexp(np.abs(wide).max(axis=1, keepdims=True))[1], out=wide)
        degrees = 1
        if self.metric == "correlation":
            wide -= wide.mean(axis=1, keepdims=True)
            degrees = self.n_features - 1
        wide /= np.sqrt(np.einsum("ij,ij->i", wide, wide) / degrees)[:, None]
        return wide.astype(self.dtype, copy=False)

    @np.errstate(invalid="ignore", divide="ignore")
    def _normalised_with_gaps(self, wide: np.ndarray) -> np.ndarray:
        """Cosine rows of o observed cells have (d / o) Σ x² = 1. A row with nothing to compare is NaN."""
        observed = np.count_nonzero(wide == wide, axis=1, keepdims=True)
        wide = np.ldexp(wide, -np.frexp(np.fmax.reduce(np.abs(wide), axis=1, keepdims=True))[1], out=wide)
        degrees = observed / self.n_features
        if self.metric == "correlation":
            wide -= np.fmax.reduce(wide, axis=1, keepdims=True)  # a constant row's mean could round
            wide -= np.nansum(wide, axis=1, keepdims=True) / observed
            degrees = observed - 1
        wide /= np.sqrt(np.nansum(wide * wide, axis=1, keepdims=True) / degrees)
        return wide.astype(self.dtype, copy=False)
