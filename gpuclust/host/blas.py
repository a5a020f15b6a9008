"""Keeps BLAS on one thread while we work, as its bits change with its thread count."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import OpenBLASController, ThreadpoolController


@cache
def _libraries() -> dict[bool, list[Any]]:
    """Return the loaded BLAS and OpenMP libraries that use threads, by whether each thread has own limits."""
    found: dict[bool, list[Any]] = {False: [], True: []}
    for library in ThreadpoolController().lib_controllers:
        layer = getattr(library, "threading_layer", "openmp")
        if layer not in ("disabled", "sequential"):
            found[layer == "openmp" or library.internal_api == "mkl"].append(library)
    return found


class _Limit:
    """The limit of one thread on some libraries, which lasts while it has users."""

    def __init__(self, per_thread: bool) -> None:
        self.per_thread, self.users, self.before = per_thread, 0, list[int]()

    def counts(self) -> list[int]:
        """Return the libraries' thread counts, apart from this limit."""
        return (
            self.before if self.users else [library.num_threads for library in _libraries()[self.per_thread]]
        )

    def enter(self) -> None:
        self.before = self.counts()
        self.users += 1
        if self.users == 1:
            self._set([1] * len(self.before))

    def leave(self) -> None:
        if self.users == 1:
            self._set(self.before)
        self.users -= 1

    def _set(self, counts: list[int]) -> None:
        # threadpoolctl lets only one thread set OpenBLAS's count, but our last user may not be our first.
        OpenBLASController.clear_controlling_thread(force=True)
        for library, count in zip(_libraries()[self.per_thread], counts, strict=True):
            if library.user_api == "blas":
                library.set_num_threads(count)
        OpenBLASController.clear_controlling_thread(force=True)


class _ThreadLimit(_Limit, threading.local):
    """The same, with attributes of its own in each thread."""


_lock, _shared, _own = threading.Lock(), _Limit(False), _ThreadLimit(True)


def _after_fork() -> None:
    """Only the forking thread lives on in the child, so only its uses are left."""
    global _lock
    _lock = threading.Lock()
    while _shared.users > _own.users:
        _shared.leave()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def thread_limits() -> list[int]:
    """Return the thread counts that the user has left the libraries. threadpoolctl keeps no other record."""
    with _lock:
        return _shared.counts() + _own.counts()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS on one thread in this block. Each thread that calls BLAS has to enter one."""
    with _lock:
        _shared.enter()
        _own.enter()
    try:
        yield
    finally:
        with _lock:
            _own.leave()
            _shared.leave()


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return ``left @ right``, with the same bits however many threads BLAS may use."""
    with serial_blas():
        return left @ right
