"""One suite for every back end."""

import os

import pytest
from hypothesis import HealthCheck, settings

import gpuclust

os.environ.setdefault("MPLBACKEND", "Agg")
settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def emulated(backend_and_emulation):
    return backend_and_emulation[1]


@pytest.fixture(params=["numpy", "numba", "cuda"])
def backend_and_emulation(request):
    if request.param != "cuda":
        yield request.param, False
        return
    from tests.emulator import cuda_backend

    with cuda_backend() as emulated:
        yield "cuda", emulated


@pytest.fixture
def backend(backend_and_emulation):
    """Each back end's name. It is also the default inside the test. Without a GPU, "cuda" is emulated."""
    with gpuclust.use_backend(backend_and_emulation[0]):
        yield backend_and_emulation[0]


@pytest.fixture
def size(emulated):
    """Choose between a size that the emulator can afford and the real one."""
    return lambda small, large: small if emulated else large
