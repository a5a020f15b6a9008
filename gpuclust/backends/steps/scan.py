"""The steps that read the user's values, before there is a working space."""

import numpy as np

from gpuclust.backends.dense import Block
from gpuclust.backends.records import Extent, Least
from gpuclust.backends.space import ROW_METRICS, TINY, working_dtype
from gpuclust.backends.step import Versioned, reduction


@Versioned
def widened(values: np.ndarray) -> np.ndarray:
    """Return the user's values unchanged, in float32 or float64."""
    if values.dtype == np.float32 or values.dtype == np.float64:
        return values
    with np.errstate(over="ignore"):  # a long double beyond float64 is then reported as infinite
        return values.astype(working_dtype(values.dtype), copy=False)


@Versioned
def extent_of(values: np.ndarray) -> Extent:
    """Return the columns' ranges, of which one is not finite if any value is not."""
    d, folds = values.shape[1], 256 // values.shape[1]
    has_tiny = False
    if values.dtype == np.float32:
        sizes = np.abs(values)
        has_tiny = bool(((sizes < TINY) & (sizes > 0)).any())
    if folds > 1 and len(values) >= 4 * folds and values.flags.c_contiguous:
        # NumPy reduces long rows far faster than many short ones.
        even = len(values) - len(values) % folds
        long = values[:even].reshape(-1, folds * d)
        values = np.concatenate([long.min(axis=0), long.max(axis=0), values[even:].ravel()]).reshape(-1, d)
    return Extent(values.min(axis=0).astype(float), values.max(axis=0).astype(float), has_tiny=has_tiny)


@reduction(lambda data, _: data.ranges(data.n_features, 1 << 20))
def scan(block: Block, metric: str) -> Extent:
    """Find the values' range and their faults."""
    values = widened[block.backend](block.source.values[block.span])
    extent = extent_of[block.backend](values)
    if not extent.is_finite:
        early = values[:64] if not np.isfinite(values[:64]).all() else values  # as in gapped data
        row, column = divmod(int(np.isfinite(early).argmin()), values.shape[1])
        extent.bad_cell = (block.first_row + row, column)
    elif metric in ROW_METRICS:
        varied = (values != (0 if metric == "cosine" else values[:, :1])).any(axis=1)
        extent.flat_row = None if varied.all() else block.first_row + int(varied.argmin())
    return extent


@reduction(lambda data, _: data.ranges(data.n_features))
def smallest_row(block: Block, origin: np.ndarray) -> Least:
    """Find the least size of a row that is not at `origin`. Its size is its greatest offset from there."""
    sizes = np.fmax.reduce(np.abs(widened[block.backend](block.source.values[block.span]) - origin), axis=1)
    return Least(float(sizes.min(where=sizes > 0, initial=np.inf)))
