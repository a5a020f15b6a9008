"""The executor of the CUDA back end: the kernels in ``kernels/``, on the current stream of the rows' GPU."""

from typing import Any

# Importing these registers their versions.
from gpuclust.backends.cuda import (  # noqa: F401
    array_ops,
    borders,
    cells,
    centers,
    distances,
    indices,
    irregular,
    memberships,
    neighbors,
    reachability,
    regrouping,
    run,
    runtime,
    scan,
    seeding,
    stacked,
)
from gpuclust.backends.cuda.source import DeviceSource
from gpuclust.backends.source import Executor
from gpuclust.backends.step import Composite, Step


class StreamExecutor(Executor):
    """A step's version queues its kernels block by block. They leave partial sums, which merge on the GPU."""

    name = "cuda"

    def open(self, values: Any, first_row: int = 0, may_copy: bool = True) -> DeviceSource:
        return DeviceSource(self, values, first_row, may_copy)

    def run(self, step: Step, data: DeviceSource, *arguments: Any) -> Any:
        function = step[self.name] if isinstance(step, Composite) else step.versions[self.name]
        with runtime.cupy().cuda.Device(data.device_id):
            return function(data, *arguments)


EXECUTOR = StreamExecutor()
