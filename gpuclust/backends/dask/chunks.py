"""Arranges a Dask array as whole rows in chunks of known size."""

import math
from typing import Any

import psutil
from dask.base import get_scheduler

_LOCAL_SCHEDULERS = ("dask.threaded", "dask.local", "dask.multiprocessing")


def on_cluster() -> bool:
    """Return whether Dask would compute through a `distributed` client."""
    scheduler = get_scheduler()
    return scheduler is not None and getattr(scheduler, "__module__", "") not in _LOCAL_SCHEDULERS


def row_chunks(array: Any) -> Any:
    """Return the array chunked along rows only, and computed once where it can be kept.

    A cluster keeps the chunks on its workers, which spill to disk and recompute what they lose. One process
    keeps them only if they are small beside its memory, and otherwise reads them again at every pass.
    """
    if any(math.isnan(size) for size in array.shape):
        # compute_chunk_sizes works in place, and the user's array must stay as it is.
        array = (array.persist() if on_cluster() else array.copy()).compute_chunk_sizes()
    array = array.rechunk({1: -1})
    return array.persist() if on_cluster() or array.nbytes < psutil.virtual_memory().available / 8 else array
