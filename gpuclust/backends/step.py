"""Steps: the operations on rows that algorithms ask for, each with a version for every back end.

The decorated function is the definition, in NumPy. ``@some_step.on("numba")`` registers another version.
``data.run(some_step, ...)`` passes its other arguments on; the executor supplies the first.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from gpuclust.host.memory import Output

P = ParamSpec("P")
R = TypeVar("R")
Function = TypeVar("Function", bound=Callable[..., Any])


class Versioned(Generic[Function]):
    """A function that a back end may replace. ``function[name]`` is the version for that back end."""

    def __init__(self, definition: Function) -> None:
        self.definition, self.versions = definition, dict[str, Function]()
        update_wrapper(self, definition, updated=())  # type: ignore[arg-type]

    def on(self, backend: str) -> Callable[[Any], Any]:
        """Return a decorator that registers a back end's version."""
        return partial(self.versions.setdefault, backend)

    def __getitem__(self, backend: str) -> Function:
        return self.versions.get(backend, self.definition)

    def __reduce__(self) -> str:
        return self.definition.__name__  # a Dask worker imports the step, and has versions of its own


class Step(Versioned[Callable[..., Any]], Generic[P, R]):
    """A function of a whole source, which needs all rows in one process unless a subclass says otherwise."""

    starts_iteration = False
    """Whether many more passes over the same rows follow."""

    def __init__(self, definition: Callable[Concatenate[Any, P], R]) -> None:
        super().__init__(definition)


class Composite(Step[P, R]):
    """A step whose definition only runs other steps, and so serves every source."""


class Reduction(Step[P, R]):
    """A function of one block, whose records merge in row order."""

    ranges: Versioned[Callable[..., list[slice]]]
    """Cuts a host source into blocks, given the step's arguments. Only shapes may decide the cut."""
    per_row: int
    """How many of the first arguments have an entry a row. A block gets its own part of them."""


class RowMap(Step[P, Any]):
    """A function that writes one block's part of a per-row result into its second argument."""

    ranges: Versioned[Callable[..., list[slice]]]
    output: Callable[..., Output]
    """Describes the result, given the source and the step's arguments."""


def reduction(
    ranges: Callable[..., list[slice]], per_row: int = 0
) -> Callable[[Callable[Concatenate[Any, P], R]], Reduction[P, R]]:
    """Return a decorator that makes a `Reduction`."""

    def define(accumulate: Callable[Concatenate[Any, P], R]) -> Reduction[P, R]:
        step = Reduction(accumulate)
        step.ranges, step.per_row = Versioned(ranges), per_row
        return step

    return define


def row_map(
    ranges: Callable[..., list[slice]], output: Callable[..., Output]
) -> Callable[[Callable[Concatenate[Any, Any, P], None]], RowMap[P]]:
    """Return a decorator that makes a `RowMap`."""

    def define(fill: Any) -> RowMap[P]:
        step: RowMap[P] = RowMap(fill)
        step.ranges, step.output = Versioned(ranges), output
        return step

    return define


def starts_iteration(step: Step[P, R]) -> Step[P, R]:
    """Mark a step that only fits use."""
    step.starts_iteration = True
    return step
