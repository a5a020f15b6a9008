"""Runs the unchanged kernels and their host code on the CPU, where there is no GPU."""

import os
import shutil
import sys
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from gpuclust.backends.cuda import device, runtime, screen_probe
from tests.emulator import stand_in
from tests.emulator.machine import MACHINES, Machine, machine

__all__ = ["cuda_backend", "emulation", "machine", "missing_tool", "to_device", "to_host"]


def missing_tool(reason):
    """Skip on a user's machine, and fail in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _driver():
    def get_version(reference):
        reference._obj.value = machine().driver_version

    if machine().driver_version is None:
        raise OSError("libcuda.so.1: cannot open shared object file")
    return SimpleNamespace(cuInit=lambda flags: machine().init_status, cuDriverGetVersion=get_version)


def _cupy():
    if machine().cupy_major is None:
        raise ModuleNotFoundError("No module named 'cupy'")
    return stand_in


def _forget_the_card():
    for remembered in (runtime._compiled, runtime._attribute, screen_probe._admitted):
        remembered.cache_clear()


@contextmanager
def emulation(**settings):
    """Install the stand-in, GPU or not, and yield its `Machine`, which takes the settings."""
    if sys.platform != "linux" or not shutil.which("g++"):
        missing_tool("The CUDA emulator needs Linux and g++.")
    MACHINES.append(Machine(**settings))
    _forget_the_card()
    try:
        with (
            mock.patch.object(runtime, "cupy", _cupy),
            mock.patch.multiple(device, load_driver=_driver, _diagnose=cache(device._diagnose.__wrapped__)),
        ):
            yield machine()
    finally:
        MACHINES.pop()
        _forget_the_card()


@contextmanager
def cuda_backend():
    """Make the "cuda" back end usable, and yield whether it is emulated."""
    if len(MACHINES) == 1 and device.unusable_reason() is None:
        yield False
    else:
        with emulation():
            yield True


def to_device(array):
    """Upload an array, in Fortran order if that is its layout."""
    array = np.asarray(array)
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return runtime.upload(array.T).T
    return runtime.upload(array)


def to_host(array):
    """Download a device array; a host array is an error."""
    return device.to_host(array)
