"""The executor of the NumPy and Numba back ends: blocks of host rows on a pool of threads."""

from typing import Any

from gpuclust.backends.dense import Block, DenseSource
from gpuclust.backends.source import Executor
from gpuclust.backends.step import Reduction, RowMap, Step
from gpuclust.host.memory import host_result
from gpuclust.host.threads import fold, for_each


class ThreadExecutor(Executor):
    """Each block runs on one thread, and records merge in row order."""

    def __init__(self, name: str) -> None:
        self.name = name

    def open(self, values: Any, first_row: int = 0, may_copy: bool = True) -> DenseSource:
        return DenseSource(self, values, first_row, may_copy)

    def run(self, step: Step, data: DenseSource, *arguments: Any) -> Any:
        function = step[self.name]
        if step.starts_iteration:
            data.cache_working_copy()
        if not isinstance(step, (Reduction, RowMap)):
            return function(data, *arguments)
        spans = step.ranges[self.name](data, *arguments)
        if isinstance(step, Reduction):
            if len(spans) == 1:
                return function(Block(data, spans[0]), *arguments)
            per_row, rest = arguments[: step.per_row], arguments[step.per_row :]
            return fold(lambda span: function(Block(data, span), *(a[span] for a in per_row), *rest), spans)
        out = host_result(data.n_rows, step.output(data, *arguments))
        for_each(lambda span: function(Block(data, span), out[span], *arguments), spans)
        return out
