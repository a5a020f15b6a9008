"""The GPU that is measured, and its limits."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

_ISSUED_PER_CLOCK = 128  # four schedulers a multiprocessor, each issuing one instruction for 32 threads


@dataclass
class Card:
    name: str
    bytes_per_second: float
    instructions_per_second: float
    xp: Any
    """The array library of the plain versions."""

    @classmethod
    def current(cls):
        import cupy
        import pynvml

        device = cupy.cuda.Device()
        pynvml.nvmlInit()
        # NVML's own numbering ignores CUDA_VISIBLE_DEVICES.
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(device.pci_bus_id)
        clock = 1e6 * pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM)
        rate = device.attributes["MultiProcessorCount"] * _ISSUED_PER_CLOCK * clock
        source, target, times = cupy.zeros(1 << 30, np.uint8), cupy.empty(1 << 30, np.uint8), []
        for _ in range(8):
            device.synchronize()
            start = time.perf_counter()
            target.data.copy_from_device(source.data, source.nbytes)
            device.synchronize()
            times.append(time.perf_counter() - start)
        return cls(pynvml.nvmlDeviceGetName(handle), 2 * source.nbytes / min(times), rate, cupy)

    def floor(self, n_bytes, instructions):
        """Return the least seconds that this much memory traffic and arithmetic can take."""
        return max(n_bytes / self.bytes_per_second, instructions / self.instructions_per_second)

    def free_cached_memory(self):
        """Hand CuPy's unused memory back, so that the peers' allocators can have it."""
        if self.xp is not np:
            self.xp.get_default_memory_pool().free_all_blocks()
