"""The state of the emulated computer: its GPUs, what it has counted, and the faults it is told to have."""

import os
import threading
from collections import Counter
from dataclasses import dataclass, field


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


@dataclass
class Machine:
    memory: int = 1 << 31
    """Bytes of device memory."""
    allocations_left: float = float("inf")
    """Allocations that succeed before all others fail."""
    n_devices: int = 2
    driver_version: int | None = 12_090
    init_status: int = 0
    cupy_major: int | None = 12
    capability: str = "90"
    has_nvrtc: bool = True
    compiles: bool = True
    seed: int = 0
    """Decides the order of blocks and threads."""
    sanitize: bool = field(default_factory=lambda: bool(os.environ.get("GPUCLUST_EMULATOR_SANITIZE")))
    """Whether every access is checked for races and overruns, which is many times slower."""
    used: int = 0
    peak: int = 0
    counts: Counter = field(default_factory=Counter)
    """launches, routines, waits, uploads, downloads, uploads_bytes, downloads_bytes."""
    launched: list = field(default_factory=list)
    """(kernel, device, stream) of each launch."""
    thread: threading.local = field(default_factory=threading.local)

    @property
    def device(self):
        return getattr(self.thread, "device", 0)

    @property
    def stream(self):
        return getattr(self.thread, "stream", NULL_STREAM)

    def refuses(self, n_bytes):
        self.allocations_left -= 1
        return self.allocations_left < 0 or self.used + n_bytes > self.memory

    def count_transfer(self, direction, n_bytes):
        self.counts.update({direction: 1, f"{direction}_bytes": n_bytes})


MACHINES = [Machine()]


def machine():
    """Return the innermost emulated computer."""
    return MACHINES[-1]


class Device:
    def __init__(self, device=None):
        self.id = machine().device if device is None else int(device)

    @property
    def compute_capability(self):
        if machine().cupy_major > machine().driver_version // 1000:
            raise CUDARuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient")
        return machine().capability

    def __enter__(self):
        if not 0 <= self.id < machine().n_devices:
            raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        self._before, machine().thread.device = machine().device, self.id
        return self

    def __exit__(self, *error):
        machine().thread.device = self._before

    def synchronize(self):
        machine().counts["waits"] += 1


class Stream:
    def __init__(self, non_blocking=False):
        pass

    def __enter__(self):
        self._before, machine().thread.stream = machine().stream, self
        return self

    def __exit__(self, *error):
        machine().thread.stream = self._before

    def synchronize(self):
        machine().counts["waits"] += 1


NULL_STREAM = Stream()
