"""Runs the unchanged fits of many small tables side by side, so that they share their heavy steps.

Each fit is a coroutine. When it asks for seeds, iterations or labels, it waits until all have asked.
Like requests then become one step on a stack of their tables. The other steps are short, and run on the host.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet

from gpuclust.backends.dense import DenseSource
from gpuclust.backends.records import ClusterCosts
from gpuclust.backends.source import Executor, Source
from gpuclust.backends.step import Step
from gpuclust.backends.steps import stacked
from gpuclust.backends.steps.centers import assign
from gpuclust.backends.steps.runs import Run, Status, Stopping, start_fuzzy, start_lloyd
from gpuclust.backends.steps.seeding import seed_plus_plus
from gpuclust.backends.steps.stacked import STACK_STARTS, STACK_WORK

_FUZZY_STEPS = 8
"""A fuzzy fit then looks whether its centres are collapsing."""


@dataclass
class _Request:
    """Some starts of one table. Requests of one `kind` are served together by ``kind[0]``."""

    table: DenseSource
    kind: tuple[Any, ...]
    batch: np.ndarray
    run: Any = None

    def answer(self) -> Any:
        """Wait for it."""
        return getcurrent().parent.switch(self)


class _SharedRun(Run):
    def __init__(self, data: DenseSource, batch: np.ndarray, m: float | None, stopping: Stopping) -> None:
        super().__init__(data, batch, stopping)
        self._table, self._kind = data, (_advance, m, replace(stopping, threshold=0.0, then_assign=False))

    def advance(self) -> None:
        self.running = np.flatnonzero(self.status == Status.RUNNING.value)
        _Request(self._table, self._kind, self.centers[self.running], self).answer()


def _advance(
    stack: Source, spans: Any, batch: Any, requests: list[_Request], m: Any, stopping: Stopping
) -> Any:
    starts = [(request.run, start) for request in requests for start in request.run.running.tolist()]
    thresholds = np.array([own.stopping.threshold for own, _ in starts])
    run = stack.run(stacked.start_run, spans, batch, m, replace(stopping, threshold=thresholds))
    run.n_iter[:] = before = np.array([own.n_iter[start] for own, start in starts])
    while (run.status == Status.RUNNING).any() and (m is None or (run.n_iter - before).max() < _FUZZY_STEPS):
        run.advance()
    for place, (own, start) in enumerate(starts):
        own.centers[start], own.status[start] = run.centers[place], run.status[place]
        own.n_iter[start] = run.n_iter[place]
        own.paths[start] += run.paths[place][1:]
        own.objectives[start] += run.objectives[place]
    return [None] * len(requests)


def _seed(stack: Source, spans: Any, draws: Any, requests: list[_Request], trials: int) -> Any:
    ends = np.cumsum([len(request.batch) for request in requests])
    return np.split(stack.run(stacked.seed_plus_plus, spans, draws), ends[:-1])


def _assign(stack: Source, spans: Any, batch: Any, requests: list[_Request]) -> Any:
    labels, costs = stack.run(stacked.assign, spans, batch)
    return [
        (own[: request.table.n_rows].copy(), ClusterCosts(weight, cost))
        for request, own, weight, cost in zip(requests, labels, costs.weight, costs.cost, strict=True)
    ]


class Lockstep(Executor):
    """Give it to the sources of the fits, and then call `run_all`."""

    def __init__(self, host: Executor, shared: Executor) -> None:
        self.name, self._host, self._shared = host.name, host, shared
        self._stacks: dict[Any, tuple[Source, dict[Source, tuple[int, int]]]] = {}

    def open(self, values: Any, first_row: int = 0, may_copy: bool = True) -> DenseSource:
        return DenseSource(self, values, first_row, may_copy)

    def run(self, step: Step, data: DenseSource, *arguments: Any) -> Any:
        if data.weights is None:
            if step is start_lloyd:
                return _SharedRun(data, arguments[0], None, arguments[1])
            if step is start_fuzzy:
                return _SharedRun(data, *arguments)
            if step is seed_plus_plus:
                return _Request(data, (_seed, arguments[0].shape[2]), arguments[0]).answer()
            if step is assign:
                return _Request(data, (_assign,), arguments[0][None]).answer()
        return self._host.run(step, data, *arguments)

    def run_all(self, fits: list[Callable[[], object]]) -> None:
        """Call each of them."""
        coroutines = [greenlet(fit) for fit in fits]
        for coroutine in coroutines:
            coroutine.gr_context = copy_context()
        answers: dict[greenlet, tuple[Any, ...]] = dict.fromkeys(coroutines, ())
        try:
            while answers:
                waiting = defaultdict(list)
                for coroutine, answer in answers.items():
                    request = coroutine.switch(*answer)
                    if not coroutine.dead:
                        key = request.kind, request.batch.shape[1], request.table.space.dtype
                        waiting[key].append((coroutine, request))
                answers = {}
                for group in waiting.values():
                    asking, requests = zip(*group, strict=True)
                    answers |= {
                        it: (answer,) for it, answer in zip(asking, self._serve(requests), strict=True)
                    }
        finally:
            for coroutine in filter(None, coroutines):  # after an error, the others leave their `with` blocks
                with suppress(Exception):
                    coroutine.throw()
            self._stacks.clear()

    def _serve(self, requests: tuple[_Request, ...]) -> Iterator[Any]:
        stack, places = self._stack([request.table for request in requests])
        serve, *options = requests[0].kind
        work = max(request.batch.shape[0] for request in requests) * requests[0].batch.shape[1]
        work *= max(request.table.n_rows for request in requests) * (stack.n_features + 8)
        size = max(
            1, min(STACK_WORK // work, STACK_STARTS // max(len(request.batch) for request in requests))
        )
        for first in range(0, len(requests), size):
            part = list(requests[first : first + size])
            spans = np.array([places[request.table] for request in part for _ in request.batch])
            yield from serve(
                stack, spans, np.concatenate([request.batch for request in part]), part, *options
            )

    def _stack(self, tables: list[DenseSource]) -> tuple[Source, dict[Source, tuple[int, int]]]:
        """Return a source that holds these tables, and their spans in it. The last one serves if it can."""
        space = tables[0].space
        stack, places = self._stacks.get(space.dtype, (None, {}))
        if stack is None or not all(table in places for table in tables):
            tables = list(dict.fromkeys([*places, *tables]))  # type: ignore[list-item]
            ends = np.cumsum([table.n_rows for table in tables]).tolist()
            places = {table: (end - table.n_rows, end) for table, end in zip(tables, ends, strict=True)}
            stack = self._shared.open(np.concatenate([table.whole() for table in tables]))
            stack.is_working = True
            self._stacks[space.dtype] = stack.prepare(space), places
        return stack, places
