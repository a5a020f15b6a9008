"""Checks of scalar parameters. Each error is a `ValueError` that names the parameter."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from gpuclust.algorithms.random_streams import RandomStreams

# The built-in types come first, as an abstract class is ten times slower to test for.
_INTEGERS, _REALS, _FLAGS = (int, Integral), (float, int, Real), (int, Integral, np.bool_)


def check_integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """Return `value` if it is an integer from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, _INTEGERS) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be an integer {span}; got {name}={value!r}.")
    return int(value)


def check_real(
    name: str, value: Any, least: float = -math.inf, most: float = math.inf, *, above: bool = False
) -> float:
    """Return `value` if it is a finite number from `least` (or, with `above`, beyond it) to `most`."""
    number = float(value) if isinstance(value, _REALS) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and least <= number <= most) or (above and number == least):
        lower = "" if least == -math.inf else f" {'greater than' if above else 'of at least'} {least:g}"
        upper = "" if most == math.inf else f"{' and' if lower else ' of'} at most {most:g}"
        raise ValueError(f"{name} must be a finite number{lower}{upper}; got {name}={value!r}.")
    return number


def check_option(name: str, value: Any, options: Collection[str], otherwise: str = "") -> str:
    """Return `value` if it is one of the strings `options`. `otherwise` names what else is allowed."""
    if not isinstance(value, str) or value not in options:
        allowed = ", ".join(map(repr, options)) + (f", or {otherwise}" if otherwise else "")
        raise ValueError(f"{name} must be one of {allowed}; got {name}={value!r}.")
    return value


def check_flag(name: str, value: Any) -> bool:
    """Return `value` if it is True or False, or a count that stands for one."""
    if not isinstance(value, _FLAGS):
        raise ValueError(f"{name} must be True or False; got {name}={value!r}.")
    return bool(value)


def is_auto(value: Any) -> bool:
    """Return whether `value` is the string "auto", without comparing an array to it."""
    return isinstance(value, str) and value == "auto"


def check_seed(random_state: Any) -> RandomStreams:
    """Return the random streams for a ``random_state``. None follows NumPy's global seed."""
    if isinstance(random_state, np.random.Generator):
        return RandomStreams(int(random_state.integers(2**63)))
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return RandomStreams(int(check_random_state(random_state).randint(2**63, dtype=np.int64)))
    return RandomStreams(check_integer("random_state", random_state, 0))
