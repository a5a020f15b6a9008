"""The routines of CuPy that the stand-in offers, each with the parameters that gpuclust may pass.

Left out on purpose: `bincount`, `einsum`, `reduceat` and `std`, whose CuPy twins add floats in no fixed
order or can need far more memory, and `append` and `repeat`, which differ between releases of CuPy 14.
"""

import numpy as np

from tests.emulator.arrays import ROUTINES, empty, exact_routine, zeros


def _where(condition, x, y):
    if not any(isinstance(value, np.ndarray | np.generic) for value in (x, y)):
        raise TypeError("Pass one value with a dtype, so that CuPy need not choose it.")
    return np.where(condition, x, y)


def _searchsorted(a, v, side="left"):
    if v.size and not a.size:
        raise ValueError("CuPy reads the last entry of `a`.")
    return np.searchsorted(a, v, side)


_UNARY = "absolute exp invert isinf log negative sqrt"
_BINARY = """add subtract multiply divide floor_divide remainder divmod power maximum minimum left_shift
right_shift bitwise_and bitwise_or bitwise_xor equal not_equal less less_equal greater greater_equal"""
_PLAIN = {
    "all": "a axis",
    "any": "a axis",
    "arange": "start stop step dtype",
    "argmax": "a axis",
    "array_equal": "a1 a2",
    "ascontiguousarray": "a dtype",
    "clip": "a a_min a_max",
    "concatenate": "tup axis",
    "diff": "a n axis prepend append",
    "full": "shape fill_value dtype",
    "full_like": "a fill_value dtype",
    "max": "a axis",
    "median": "a",
    "min": "a axis",
    "ones_like": "a dtype",
    "sort": "a axis",
    "take": "a indices axis",
    "zeros_like": "a dtype",
}
_OF_INTEGERS = {"cumsum": "a axis dtype out", "mean": "a", "sum": "a axis dtype"}
_WAITING = {"flatnonzero": "a", "nonzero": "a", "unique": "ar return_index return_inverse return_counts"}

for _names, _inputs in ((_UNARY, "x"), (_BINARY, "x1 x2")):
    for _name in _names.split():
        exact_routine(getattr(np, _name), f"{_inputs} out dtype casting")
for _table, _kind in ((_PLAIN, {}), (_OF_INTEGERS, {"integers_only": True}), (_WAITING, {"waits": True})):
    for _name, _parameters in _table.items():
        exact_routine(getattr(np, _name), _parameters, name=_name, **_kind)
exact_routine(np.argsort, "a axis kind", kind="stable")
exact_routine(np.minimum.at, "a indices b", integers_only=True, name="minimum.at")
exact_routine(_searchsorted, "a v side", name="searchsorted")
exact_routine(_where, "condition x y", name="where")
ROUTINES |= {
    "empty": empty,
    "zeros": zeros,
    "empty_like": lambda prototype: empty(prototype.shape, prototype.dtype),
    "shape": lambda a: a.shape,
}
