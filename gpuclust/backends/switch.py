"""Chooses the back end for a call."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module

from gpuclust.backends.source import Executor
from gpuclust.backends.threaded import ThreadExecutor
from gpuclust.host.threads import run_uninterrupted

BACKENDS = ("auto", "cpu", "cuda", "numba", "numpy")
GPU_ROWS = 10_000
"""From this many host rows, ``"auto"`` uses a GPU."""
COMPILED_ROWS = 5_000
"""From this many rows, or this many multiply-adds in one pass, ``"cpu"`` is worth a wait for Numba."""
COMPILED_WORK = 2e10
COMPILED_FIT_WORK = 5e6
"""The same for a fit, which makes many passes. Below it, 20 iterations take NumPy under 10 ms."""

_chosen: ContextVar[str] = ContextVar("gpuclust_backend", default="auto")


def _checked(name: object, source: str) -> str:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(map(repr, BACKENDS))}; got {name!r}.")
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the calls inside a ``with`` block on one back end.

    An explicit ``backend=`` argument wins over this, and this wins over ``GPUCLUST_BACKEND``.

    Parameters
    ----------
    name : {"auto", "cpu", "cuda", "numba", "numpy"}
        The back end for calls that leave ``backend="auto"``, in this thread.
    """
    token = _chosen.set(_checked(name, "backend"))
    try:
        yield
    finally:
        _chosen.reset(token)


def available_backends() -> list[str]:
    """List the back ends that can run here.

    Returns
    -------
    list of str
        ``"cuda"`` if a GPU is usable, ``"numba"`` if Numba can compile, and ``"numpy"``.
    """
    from gpuclust.backends.cuda import device

    usable = {"cuda": not device.unusable_reason(), "numba": _numba_works(), "numpy": True}
    return [name for name in usable if usable[name]]


def requested_backend(name: str) -> str:
    """Return what the argument, `use_backend` or the environment asks for, in that order."""
    if _checked(name, "backend") != "auto" or (name := _chosen.get()) != "auto":
        return name
    return _checked(os.environ.get("GPUCLUST_BACKEND") or "auto", "GPUCLUST_BACKEND")


def choose_backend(
    name: str, n_rows: int, work: float, on_device: bool, fitted: str | None = None, to_fit: bool = False
) -> str:
    """Return ``"cuda"``, ``"numba"`` or ``"numpy"``.

    A model stays on its `fitted` back end while that is usable. One from a GPU also predicts on a laptop.
    """
    name = requested_backend(name)
    if name == "cuda" or (name == "auto" and (on_device or n_rows >= GPU_ROWS or fitted == "cuda")):
        from gpuclust.backends.cuda import device

        if on_device or name == "cuda" or fitted in (None, "cuda"):
            reason = device.unusable_reason()
            if not reason:
                return "cuda"
            if name == "cuda" and fitted != "cuda":
                raise RuntimeError(f'backend="cuda" cannot run: {reason}')
            if device.gpu_present():
                _warn_once(reason)
    if name not in ("numba", "numpy"):
        large = n_rows >= COMPILED_ROWS or work >= (COMPILED_FIT_WORK if to_fit else COMPILED_WORK)
        name = fitted if fitted in ("numba", "numpy") else "numba" if large else "numpy"
    return "numba" if name == "numba" and _numba_works() else "numpy"


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"gpuclust is using the CPU, although there is a GPU: {reason}", UserWarning, stacklevel=5)


@cache
def _numba_works() -> bool:
    try:
        return run_uninterrupted(import_module, "gpuclust.backends.numba.executor").compiles()
    except Exception as error:  # Numba and LLVM raise many kinds
        message = f"gpuclust is using NumPy, as Numba cannot compile its loops: {error}"
        warnings.warn(message, UserWarning, stacklevel=6)
        return False


@cache
def executor_of(backend: str) -> Executor:
    """Import a back end, and return its executor."""
    if backend == "numpy":
        return ThreadExecutor("numpy")
    return run_uninterrupted(import_module, f"gpuclust.backends.{backend}.executor").EXECUTOR
