"""One suite for every back end."""

import os
import sys
from importlib.util import find_spec

import pytest

import gpuclust
from tests.emulator import cuda_backend

os.environ.setdefault("MPLBACKEND", "Agg")
if find_spec("hypothesis"):  # only test_properties.py needs it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        max_examples=12,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.fixturenames:
            item.add_marker("gpu")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def cuda():
    """Run on the GPU, or else under the emulator. The value says whether it is emulated."""
    with cuda_backend() as emulated:
        yield emulated


@pytest.fixture
def emulated(backend_and_emulation):
    return backend_and_emulation[1]


@pytest.fixture(params=["numpy", "numba", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend_and_emulation(request):
    if request.param != "cuda":
        yield request.param, False
        return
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
