"""The Numba back end: the threads' executor, with compiled versions of the hot steps."""

import numba
import numpy as np

# Importing these registers their versions.
from gpuclust.backends.numba import (  # noqa: F401
    batches,
    borders,
    cells,
    centers,
    distances,
    fuzzy,
    gapped,
    indices,
    lloyd,
    memberships,
    neighbors,
    pairs,
    reachability,
    regrouping,
    scan,
    seeding,
    small_runs,
    sparse,
    stacked,
    tree,
)
from gpuclust.backends.threaded import ThreadExecutor

EXECUTOR = ThreadExecutor("numba")


def compiles() -> bool:
    """Return False if the user has turned compilation off, and raise if a loop on vectors cannot be built."""
    if numba.config.DISABLE_JIT:
        return False
    scan.extent_of(np.zeros((64, 64), np.float32))
    return True
