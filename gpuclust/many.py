"""Fits one estimator to many tables at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone

from gpuclust._center_estimator import CenterClusterer
from gpuclust._progress import Tick, progress
from gpuclust._stacked_models import fit_stacked
from gpuclust.algorithms.many.plain import is_plain
from gpuclust.backends.arrays import place_of, to_host, uploaded_if
from gpuclust.backends.steps.stacked import STACK_STARTS, STACK_WORK
from gpuclust.backends.switch import choose_backend, executor_of, requested_backend
from gpuclust.host.threads import for_each, one_thread, thread_count
from gpuclust.inputs.parameters import check_seed
from gpuclust.inputs.tables import Table, read_table
from gpuclust.kmeans import KMeans

Model = TypeVar("Model", bound=CenterClusterer)

_SMALL_ROWS, _SMALL_WORK = 1 << 14, 1 << 25
"""Up to these rows and multiply-adds a step, a table is one thread's work, or one block's on a GPU."""
_THREADED_WORK = 1 << 30
"""Larger fits take turns. Each keeps all cores busy, and Ctrl-C would have to wait for it in a thread."""
_CPU_STACK_VALUES, _GPU_STACK_VALUES = 1 << 21, 1 << 26
"""What stays in a processor's cache from step to step, and what any GPU has room for."""


def fit_many(estimator: Model, tables: Any) -> list[Model]:
    """Fit a clone of an estimator to each of many tables.

    Small tables share launches on a GPU, and threads and compiled loops on a CPU.

    Parameters
    ----------
    estimator : KMeans or FuzzyCMeans
        With any options. It is not changed.
    tables : array of shape (n_tables, n_samples, n_features), or sequence of tables
        Anything that `fit` takes, with the same columns and any numbers of rows.

    Returns
    -------
    list of estimators
        For each table, what a separate `fit` gives, near-ties apart. An error names the table's position.

    Examples
    --------
    >>> from gpuclust import KMeans, fit_many
    >>> models = fit_many(KMeans(2, random_state=0), [[[0], [1], [9]], [[0], [8], [9], [10]]])
    >>> [model.labels_.tolist() for model in models]
    [[0, 0, 1], [0, 1, 1, 1]]
    """
    if not isinstance(estimator, CenterClusterer):
        raise TypeError(f"fit_many takes a KMeans or a FuzzyCMeans; got {type(estimator).__name__}.")
    estimator._check_parameters()
    batch = _Batch(clone(estimator), _listed(tables))
    with progress(estimator.verbose, estimator._title, len(batch.models), " tables") as tick:
        batch.fit(tick)
    return batch.models


def _listed(tables: Any) -> list[Any]:
    dimensions = len(tables.shape) if hasattr(tables, "shape") else 3
    if dimensions != 3 and (dimensions != 1 or tables.dtype != object):
        raise ValueError(
            f"tables must be a 3-D array or a sequence of tables; got shape {tuple(tables.shape)}. "
            "For one table, pass [X]."
        )
    if place_of(tables) == "device":
        from gpuclust.backends.cuda.device import as_device_array

        tables = as_device_array(tables)
    return list(tables)


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, MemoryError) as error:
        kind = next(kind for kind in (ValueError, TypeError, MemoryError) if isinstance(error, kind))
        raise kind(f"Table {number}: {error}") from error


def _side_by_side(work: Callable[[Any], None], items: list[Any]) -> None:
    """Spread the items over the threads. If they are enough for all, each keeps to its own."""
    for_each(one_thread()(work) if len(items) >= 2 * thread_count() else work, items)


class _Batch:
    """Each table takes the first way that suits it: in a stack, in lockstep, or by an ordinary fit."""

    def __init__(self, template: Any, inputs: list[Any]) -> None:
        self.template, self.inputs, self.k = template, inputs, int(template.n_clusters)
        self.tables: list[Table] = []
        for number, X in enumerate(inputs):
            with _naming(number):
                self.tables.append(self._checked(X))
        plain = str | int | float | None
        self._mutable = [name for name, value in vars(template).items() if not isinstance(value, plain)]
        self.models: list[Any] = [self._blank() for _ in inputs]
        # What the fits use in place of these parameters. Seeds are drawn here, in order, and not in threads.
        self.settings = [{"verbose": False, "backend": requested_backend(template.backend)} for _ in inputs]
        if template.random_state is None and not callable(template.init):
            for own in self.settings:
                own["random_state"] = check_seed(None).entropy

    def _checked(self, X: Any) -> Table:
        last, like = self.tables[-1:], self.inputs[len(self.tables) - 1]
        if (
            last
            and type(X) is np.ndarray
            and last[0].values is like
            and (X.shape, X.dtype) == (like.shape, like.dtype)
        ):
            return replace(last[0], values=X)  # there is nothing new to check
        table = read_table(X, nan_policy=self.template.nan_policy)
        self.template._check_shape(table)
        first = self.tables[0] if self.tables else table
        if table.values.shape[1] != first.values.shape[1]:
            raise ValueError(
                f"X has {table.values.shape[1]} features, but table 0 has {first.values.shape[1]}."
            )
        if table.columns and first.columns and table.columns != first.columns:
            raise ValueError(f"X has the columns {table.columns}, but table 0 has {first.columns}.")
        return table

    def _blank(self) -> Any:
        """Return a clone, in a hundredth of scikit-learn's time."""
        model = object.__new__(type(self.template))
        vars(model).update(vars(self.template))
        for name in self._mutable:
            setattr(model, name, deepcopy(getattr(model, name)))
        return model

    def _work(self, number: int) -> int:
        n_rows, n_features = self.tables[number].values.shape
        return n_rows * self.k * (n_features + 8)

    def _is_small(self, number: int) -> bool:
        table = self.tables[number]
        if table.place == "dask" or issparse(table.values) or table.values.shape[0] > _SMALL_ROWS:
            return False
        gapped = table.nan_policy == "omit" and not np.isfinite(to_host(table.values)).all()
        return self._work(number) <= _SMALL_WORK and not gapped

    def fit(self, tick: Tick) -> None:
        """Fit all the models."""
        has_own_fit = type(self.template).fit is not CenterClusterer.fit
        small = [] if has_own_fit else list(filter(self._is_small, range(len(self.tables))))
        if small:
            self._fit_small(small, tick)

        def fit_alone(number: int) -> None:
            with self._fitting(number) as model:
                model.fit(self.inputs[number])
            tick(1)

        def takes_a_thread(number: int) -> bool:
            table, work = self.tables[number], self._work(number)
            if table.place != "host" or work > _THREADED_WORK or callable(self.template.init):
                return False
            return choose_backend(self.template.backend, table.values.shape[0], work, False) != "cuda"

        large = set(range(len(self.tables))).difference(small)
        _side_by_side(fit_alone, threaded := list(filter(takes_a_thread, sorted(large))))
        for number in sorted(large.difference(threaded)):
            fit_alone(number)

    @contextmanager
    def _fitting(self, number: int, **settings: Any) -> Iterator[Any]:
        model, settings = self.models[number], self.settings[number] | settings
        own = {name: getattr(model, name) for name in settings}
        vars(model).update(settings)
        with _naming(number):
            yield model
        vars(model).update(own)

    def _fit_small(self, numbers: list[int], tick: Tick) -> None:
        on_device = [number for number in numbers if self.tables[number].place == "device"]
        size = sum(self.tables[number].values.shape[0] for number in numbers), sum(map(self._work, numbers))
        backend = choose_backend(self.template.backend, *size, bool(on_device), to_fit=True)
        # Python's work for a table takes longer than its trip through the host.
        rows = {number: to_host(self.tables[number].values) for number in numbers}
        with self.tables[on_device[0]].values.device if on_device else nullcontext():
            left = self._fit_stacked(rows, backend, tick)
            for group in self._groups(left, rows, _GPU_STACK_VALUES):
                self._fit_in_lockstep({number: rows[number] for number in sorted(group)}, backend)
                tick(len(group))
        for number in on_device:
            fitted = vars(self.models[number])
            with self.tables[number].values.device:
                fitted |= {
                    it: uploaded_if(True, fitted[it]) for it in ("labels_", "memberships_") if it in fitted
                }

    def _groups(self, numbers: list[int], rows: dict[int, Any], most_values: int) -> list[list[int]]:
        """Return stacks of one dtype. Similar lengths go together, as arrays by table fit the longest."""
        groups: list[list[int]] = []
        for number in sorted(numbers, key=lambda number: (rows[number].dtype.str, len(rows[number]))):
            own, most = rows[number], min(STACK_STARTS, STACK_WORK // self._work(number))
            if (
                not groups
                or rows[groups[-1][0]].dtype != own.dtype
                or len(groups[-1]) >= min(most, most_values / own.size)
            ):
                groups.append([])
            groups[-1].append(number)
        return groups

    def _fit_stacked(self, rows: dict[int, Any], backend: str, tick: Tick) -> list[int]:
        """Fit the tables that need only plain k-means, and return the others."""
        model, first = self._blank(), next(iter(rows))
        if (
            type(model) is not KMeans
            or model.max_samples is not None
            or callable(model.init)
            or model._is_limited
        ):
            return list(rows)
        with _naming(first):
            given = model._given_centers(model._read(self.inputs[first], reset=True))
        plan = model._plan_with(model.init if given is None else given)
        columns = self.tables[first].columns
        lengths = {n for n in set(map(len, rows.values())) if is_plain(plan, n, model.n_features_in_, self.k)}
        plain = [it for it, own in rows.items() if len(own) in lengths and self.tables[it].columns == columns]
        features = {name: value for name, value in vars(model).items() if name not in vars(self.template)}
        seeded = check_seed(model.random_state) if plain and model.random_state is not None else None
        if plain:
            model._warn_of_idle_parameters()

        def fit_group(group: list[int]) -> None:
            streams = [seeded or check_seed(self.settings[number]["random_state"]) for number in group]
            found = fit_stacked(model, [rows[number] for number in group], streams, given, backend)
            for number, attributes in zip(group, found, strict=True):
                if attributes:
                    vars(self.models[number]).update(attributes, **features)
            tick(len(found) - found.count(None))

        if backend == "cuda":
            list(map(fit_group, self._groups(plain, rows, _GPU_STACK_VALUES)))
        else:
            _side_by_side(fit_group, self._groups(plain, rows, _CPU_STACK_VALUES))
        return [number for number in rows if not hasattr(self.models[number], "labels_")]

    def _fit_in_lockstep(self, rows: dict[int, Any], backend: str) -> None:
        from gpuclust.algorithms.many.lockstep import Lockstep  # and greenlet with it

        host = choose_backend("numba", 0, 0, False) if backend == "cuda" else backend
        lockstep = Lockstep(executor_of(host), executor_of(backend))

        def fit(number: int) -> None:
            with self._fitting(number, backend=host, _executor=lockstep) as model:
                model.fit(self.inputs[number] if self.tables[number].columns else rows[number])
            del model._executor
            model.backend_ = backend

        lockstep.run_all([partial(fit, number) for number in rows])
