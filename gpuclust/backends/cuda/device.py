"""Finding a GPU, and moving arrays to and from it."""

from typing import Any

import numpy as np


def unusable_reason() -> str | None:
    """Return why the CUDA back end cannot run and what to do about it, or None if it can."""
    return "not built yet"


def gpu_present() -> bool:
    """Return whether this process is meant to see a GPU, usable or not."""
    return False


def describe() -> list[str]:
    """Return lines on the driver, CuPy and each GPU, for `show_config`."""
    return []


def as_device_array(foreign: Any) -> Any:
    """Return a CuPy, cuDF or DLPack device array as a CuPy array, without a trip through the host."""
    raise NotImplementedError


def to_host(array: Any) -> np.ndarray:
    """Download a CuPy array."""
    raise NotImplementedError


def to_device(array: np.ndarray) -> Any:
    """Upload a NumPy array."""
    raise NotImplementedError
