"""Admits the tensor-core screen on a GPU. CUDA does not say how tensor cores round, and cards differ."""

import warnings
from functools import cache
from typing import Any

import numpy as np

from gpuclust.backends.cuda import runtime, screen
from gpuclust.backends.cuda.direct_labels import label_directly
from gpuclust.backends.cuda.screen import TILE, Frame, Halves
from gpuclust.backends.cuda.screened_labels import label_by_screen
from gpuclust.backends.cuda.source import Block

_OLDEST_CAPABILITY = 80
_FEATURES = 256
_ERROR_PER_FEATURE = 2.0**-22
"""What ``screen_bounds.cuh`` allows a product, in parts of the two rows' lengths."""


def screen_pays(n_queries: int, n_candidates: int, n_features: int) -> bool:
    """Return whether the screen suits this much work, and may run on the current GPU."""
    if not screen.suits(n_queries, n_candidates, n_features):
        return False
    library = runtime.cupy()
    return _admitted(library, library.cuda.runtime.getDevice())


@cache
def _admitted(library: Any, device: int) -> bool:
    if int(library.cuda.Device(device).compute_capability) < _OLDEST_CAPABILITY:
        return False
    rows = _hard_rows()
    if _estimates_hold(rows) and _labels_agree(rows):
        return True
    message = "This GPU's tensor cores round more than gpuclust allows, so it uses its slower direct kernels."
    warnings.warn(message, UserWarning, stacklevel=2)
    return False


def _hard_rows() -> np.ndarray:
    """Return a tile of float16 values whose sums lose the most to truncation."""
    rng = np.random.default_rng(0)
    rows = rng.uniform(1, 2, (4, TILE // 4, _FEATURES))  # of one sign, so that the losses add up
    rows[1, :, 0] *= 2.0 ** rng.integers(8, 14, TILE // 4)  # the other terms fall off the end of the sum
    rows[2] *= rng.choice([-1, 1], rows[2].shape) * 2.0 ** rng.integers(-12, 8, rows[2].shape)
    rows[3] = rows[3, 0] + rng.integers(-1, 2, rows[3].shape) * 2.0**-10  # near-ties
    return rows.reshape(TILE, -1).astype(np.float16).astype(np.float32)


def _estimates_hold(rows: np.ndarray) -> bool:
    """Return whether all pairs' estimates are within the bound that the screen relies on."""
    halves = Halves(runtime.upload(rows), Frame(runtime.zeros(_FEATURES, np.float32), 1.0))
    numbers, scores = runtime.zeros((TILE, TILE), np.int32), runtime.zeros((TILE, TILE), np.float32)
    lists = {"cutoffs": runtime.upload(np.full(TILE, screen.OPEN_CUTOFF, np.float32)), "scores": scores}
    meeting = halves.meeting(halves, slice(0, TILE))
    screen.collect_candidates(meeting, range(TILE), numbers, found=runtime.zeros(TILE, np.int32), **lists)
    found = np.full((TILE, TILE), np.nan)
    np.put_along_axis(found, runtime.download(numbers), runtime.download(scores), axis=1)
    products = rows.astype(np.float64) @ rows.T
    squares = products.diagonal()
    allowed = _FEATURES * _ERROR_PER_FEATURE * (squares[:, None] + squares)
    return bool((np.abs(found - (squares - 2 * products)) <= allowed).all())


def _labels_agree(rows: np.ndarray) -> bool:
    points, batch = runtime.upload(rows), runtime.upload(rows[None, ::2])
    labels = runtime.empty((2, TILE), np.int32)
    label_directly(Block(0, points, None), batch, labels[0])
    label_by_screen(points, batch, labels[1])
    return np.array_equal(*runtime.download(labels))
