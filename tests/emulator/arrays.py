"""Device arrays for the stand-in: poisoned when fresh, guarded at both ends, never silently on the host."""

import math
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.emulator.machine import Device, OutOfMemoryError, PinnedMemory, machine

GUARD = 512
POISON = 0xFF
GUARD_BYTES = bytes([0xFE, 0xFF, 0xFF, 0xFF]) * (GUARD // 4)  # NaN, and unlike a stray -1
ROUTINES = {}
"""What NumPy's functions hand device arrays to, by name. CuPy offers each under the same name."""


class Allocation:
    def __init__(self, n_bytes):
        self.charged, self.owner = 0, machine()
        charged = -(-n_bytes // 512) * 512
        if self.owner.refuses(charged):
            raise OutOfMemoryError(f"Out of memory allocating {charged:,} bytes.")
        self.charged, self.device = charged, self.owner.device
        self.owner.used += charged
        self.owner.peak = max(self.owner.peak, self.owner.used)
        store = np.full(n_bytes + 3 * GUARD, POISON, np.uint8)
        start = GUARD + -store.ctypes.data % GUARD
        self.bytes = store[start : start + n_bytes]
        self.bounds = store.ctypes.data + start, store.ctypes.data + start + n_bytes
        self.guards = store[start - GUARD : start], store[start + n_bytes : start + n_bytes + GUARD]
        for guard in self.guards:
            guard[:] = np.frombuffer(GUARD_BYTES, np.uint8)

    def intact(self):
        return all(guard.tobytes() == GUARD_BYTES for guard in self.guards)

    def __del__(self):
        self.owner.used -= self.charged


def _method(name):
    def routine(self, *args, **options):
        return ROUTINES[name](self, *args, **options)

    return routine


class ndarray(NDArrayOperatorsMixin):
    """The part of `cupy.ndarray` that gpuclust uses."""

    def __init__(self, view, allocation):
        self._view, self._allocation = view, allocation

    shape = property(lambda self: self._view.shape)
    dtype = property(lambda self: self._view.dtype)
    ndim = property(lambda self: self._view.ndim)
    size = property(lambda self: self._view.size)
    nbytes = property(lambda self: self._view.nbytes)
    itemsize = property(lambda self: self._view.itemsize)
    strides = property(lambda self: self._view.strides)
    flags = property(lambda self: self._view.flags)
    T = property(lambda self: self._alias(self._view.T))
    data = property(lambda self: SimpleNamespace(ptr=self._view.ctypes.data))
    device = property(lambda self: Device(self._allocation.device))

    def _alias(self, view):
        shared = view.size == 0 or np.may_share_memory(view, self._view)
        return ndarray(view, self._allocation) if shared else computed(view)

    def _here(self):
        if self._allocation.device != machine().device:
            raise ValueError(f"The array is on device {self._allocation.device}, not the current one.")
        return self._view

    def __len__(self):
        return len(self._view)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return ROUTINES[name](*inputs, **options) if name in ROUTINES else NotImplemented

    def __array_function__(self, func, types, args, kwargs):
        return ROUTINES[func.__name__](*args, **kwargs) if func.__name__ in ROUTINES else NotImplemented

    def __dlpack_device__(self):
        return 2, self._allocation.device

    def __getitem__(self, key):
        return self._alias(self._view[_index(key)])

    def __setitem__(self, key, value):
        machine().counts["routines"] += 1
        index, value = _index(key), _operand(value)
        value = value.copy() if isinstance(value, np.ndarray) else value
        target = self._here()
        target[index] = value
        if any(isinstance(part, np.ndarray) for part in index):
            written = np.broadcast_to(np.asarray(value).astype(self.dtype), target[index].shape)
            if not np.array_equal(target[index], written, equal_nan=True):
                raise ValueError("Where an index repeats, CuPy stores any one of the values.")

    def reshape(self, *shape):
        return self._alias(self._view.reshape(*shape))

    def ravel(self):
        return self._alias(self._view.ravel())

    def view(self, dtype):
        return self._alias(self._view.view(dtype))

    def copy(self):
        return computed(self._view)  # to the current device, from any

    def astype(self, dtype, copy=True):
        return self if not copy and dtype == self.dtype else computed(self._here().astype(dtype))

    all, any, argmax, clip = map(_method, ("all", "any", "argmax", "clip"))
    max, min, sum, take = map(_method, ("max", "min", "sum", "take"))

    def fill(self, value):
        self[...] = value

    def get(self, out=None):
        machine().count_transfer("downloads", self.nbytes)
        machine().counts["waits"] += 1
        if out is None:
            return self._view.copy()
        _check_transfer(out, self)
        out[...] = self._view
        return out

    def set(self, arr, stream=None):
        _check_transfer(arr, self)
        machine().count_transfer("uploads", self.nbytes)
        if stream is None:
            self._here()[...] = arr
            return
        owner = arr
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if not isinstance(owner, PinnedMemory):
            raise ValueError("A copy from pageable memory overlaps nothing.")
        machine().events.append("copy")
        stream._copy_later(self._here(), arr)


def _check_transfer(host, device):
    if not isinstance(host, np.ndarray) or host.dtype != device.dtype:
        raise TypeError(f"A transfer needs a NumPy array of {device.dtype}.")
    if host.shape != device.shape or not (host.flags.c_contiguous and device.flags.c_contiguous):
        raise ValueError("A transfer needs contiguous arrays of one shape.")


def _operand(value):
    if isinstance(value, np.ndarray):
        raise TypeError("A host array was passed where a device array is needed.")
    if isinstance(value, list | tuple):
        return type(value)(map(_operand, value))
    return value._here() if isinstance(value, ndarray) else value


def _index(key):
    parts = _operand(key if isinstance(key, tuple) else (key,))
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if any(array.dtype == bool for array in arrays):
        if len(parts) > 1:
            raise IndexError("CuPy takes a mask beside other indices only in some cases.")
        machine().counts["waits"] += 1
    return parts if any(part is ... for part in parts) else (*parts, ...)  # one element is still an array


def empty(shape, dtype=float):
    shape, dtype = tuple(shape) if np.iterable(shape) else (shape,), np.dtype(dtype)
    if (
        not dtype.isnative
        or (dtype.kind not in "biufc" and dtype.name != "bfloat16")
        or dtype == np.longdouble
    ):
        raise ValueError(f"Unsupported dtype {dtype}")
    allocation = Allocation(math.prod(shape) * dtype.itemsize)
    return ndarray(allocation.bytes.view(dtype).reshape(shape), allocation)


def zeros(shape, dtype=float):
    array = empty(shape, dtype)
    array._view[...] = 0
    return array


def computed(result):
    """Return a library routine's result as a new device array."""
    machine().counts["routines"] += 1
    array = empty(np.shape(result), result.dtype)
    array._view[...] = result
    return array


def exact_routine(function, parameters, integers_only=False, waits=False, name=None, **fixed):
    """Wrap a NumPy function whose CuPy twin takes these `parameters`, and gives the same bits every time."""
    name, parameters = name or function.__name__, parameters.split()

    def routine(*args, **options):
        if len(args) > len(parameters) or not set(options) <= set(parameters):
            raise TypeError(f"The stand-in for cupy.{name} takes only {parameters}.")
        given = options.get("out")
        args, options = _operand(args), {key: _operand(value) for key, value in options.items()}
        if integers_only and any(
            getattr(a, "dtype", None) in ("f4", "f8") for a in (*args, *options.values())
        ):
            raise TypeError(f"cupy.{name} of floats is not reproducible.")
        with np.errstate(all="ignore"):
            result = function(*args, **fixed | options)
        machine().counts["waits"] += waits
        if given is not None or result is None:
            machine().counts["routines"] += 1
            return given[0] if isinstance(given, tuple) else given
        return tuple(map(computed, result)) if isinstance(result, tuple) else computed(np.asarray(result))

    routine.parameters = parameters
    return ROUTINES.setdefault(name, routine)
