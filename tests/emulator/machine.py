"""The state of the emulated computer: its GPUs, what it has counted, and the faults it is told to have."""

import os
import threading
from collections import Counter
from dataclasses import dataclass, field

import numpy as np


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
    multiprocessors: int = 132
    float64_slowdown: int = 2
    tensor_core_error: float = 31
    """Units of 2⁻²³ of its largest term by which each sum of 16 products errs. The screen allows for 31."""
    has_nvrtc: bool = True
    has_headers: bool = True
    foreign_pool: bool = False
    """Whether another allocator has taken all the memory for its own pool."""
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
    events: list = field(default_factory=list)
    """Each "launch", "wait", "copy" on another stream, and "arrival" of such copies, in order."""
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
        self._copies = []

    def _copy_later(self, target, source):
        """Spoil the target now, and read the source only at the next wait, as late as a GPU might."""
        target.view(np.uint8)[...] = 0xFF
        self._copies.append((target, source))

    def __enter__(self):
        self._before, machine().thread.stream = machine().stream, self
        return self

    def __exit__(self, *error):
        machine().thread.stream = self._before

    def synchronize(self):
        machine().counts["waits"] += 1
        machine().events.append("wait" if self is machine().stream else "arrival")
        while self._copies:
            np.copyto(*self._copies.pop(0))


class PinnedMemory(bytearray):
    pass


NULL_STREAM = Stream()
