"""CPU threads over fixed row ranges, so that no result depends on how many threads there are."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import joblib

from gpuclust.host.blas import thread_limits

Item = TypeVar("Item")
Record = TypeVar("Record")


class _Shared:
    """Per-process state. A forked child inherits no threads, so it starts afresh."""

    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gpuclust")
        self.allowance = 0


_shared = _Shared()
_alone = ContextVar("gpuclust_one_thread", default=False)


def thread_count() -> int:
    """Return the process's CPU allowance, lowered by ``OMP_NUM_THREADS`` and by threadpoolctl's limits."""
    _shared.allowance = _shared.allowance or joblib.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(filter(None, [_shared.allowance, asked.isdigit() and int(asked), *thread_limits()]))


def free_threads() -> int:
    """Return how many threads the calling one may put to work, itself included."""
    return 1 if _alone.get() else thread_count()


@contextmanager
def one_thread() -> Iterator[None]:
    """Let the calling thread work alone in this block, as the other threads have work of their own."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def split_rows(n_rows: int, most: int) -> list[slice]:
    """Cut rows into near-equal ranges of at most about `most`, an even number of them if several."""
    count = -(-n_rows // max(most, 1))
    if count <= 1:
        return [slice(0, n_rows)]
    size = -(-n_rows // (count + count % 2))
    if size > 32:
        size += -size % 64  # whole SIMD tiles
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def for_each(work: Callable[[Item], object], items: Sequence[Item]) -> None:
    """Call `work` on every item, on all threads. An error or Ctrl-C stops after the items in hand."""
    helpers = min(free_threads(), len(items)) - 1 if len(items) > 1 else 0
    # Once the main thread has ended, Python's pools take no more work from the threads that outlive it.
    if not helpers or not threading.main_thread().is_alive():
        for item in items:
            work(item)
        return
    waiting = list(reversed(items))

    def drain() -> None:
        try:
            while True:
                try:
                    item = waiting.pop()
                except IndexError:
                    return
                work(item)
        finally:
            waiting.clear()

    # The caller works too and withdraws unstarted helpers, so nested and concurrent calls cannot deadlock.
    futures = [_shared.pool.submit(drain) for _ in range(helpers)]
    try:
        drain()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()


def run_uninterrupted(work: Callable[..., Record], *arguments: Any) -> Record:
    """Call `work` where Ctrl-C ends only the wait for it: a half-done import or compilation breaks Numba."""
    if threading.current_thread() is not threading.main_thread():
        return work(*arguments)
    return _shared.pool.submit(work, *arguments).result()


def fold(
    work: Callable[[Item], Record],
    items: Sequence[Item],
    merge: Callable[[Any, Any], Any] = lambda earlier, later: earlier.merge(later),
) -> Record:
    """Return the records of all items, merged in the items' order as soon as their turn comes."""
    if len(items) == 1:
        return work(items[0])
    lock = threading.Lock()
    early: dict[int, Record] = {}
    merged: Any = None
    turn = 0

    def run(number: int) -> None:
        nonlocal merged, turn
        record = work(items[number])
        with lock:
            early[number] = record
            while turn in early:
                merged = merge(merged, early.pop(turn)) if turn else early.pop(turn)
                turn += 1

    for_each(run, range(len(items)))
    return merged
