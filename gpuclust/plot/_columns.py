"""The user's own columns, and what a pipeline's transformers make of their names and values."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from gpuclust.backends.arrays import is_from, place_of, to_host
from gpuclust.inputs.tables import read_table

_MOST_CATEGORIES = 40
"""More do not fit along an axis."""
_ROUNDING = 1e-4
"""Of a column's range: values this close may be equal after a transformer that works in float32."""


def take(array: Any, positions: np.ndarray) -> np.ndarray:
    """Return some rows of a host, device or Dask array, on the host."""
    if place_of(array) != "device":
        rows = array[positions]
        rows = rows.compute() if place_of(rows) == "dask" else rows
        return np.where(rows.mask, np.nan, rows.data) if np.ma.is_masked(rows) else to_host(rows)
    from gpuclust.backends.cuda import device

    with array.device:
        return to_host(array[device.to_device(positions)])


def is_frame(X: Any) -> bool:
    """Return whether X is a frame on the host."""
    return is_from(X, "pandas", "DataFrame") or is_from(X, "polars", "DataFrame")


class OwnColumns:
    """A table as the user holds it. Its columns may have gaps, or hold categories."""

    def __init__(self, X: Any, name: str = "X") -> None:
        self._name = name
        self.names: list[Any] | None = None
        if is_frame(X):
            self._values, self.names = X, list(X.columns)
        elif issparse(X) or isinstance(X, np.ndarray):
            self._values = csr_array(X) if issparse(X) else X
        else:
            table = read_table(X, name, "omit")
            self._values, self.names = table.values, table.columns
        self.n_rows, self.n_columns = self._values.shape
        self.categories = cache(self._categories)

    @classmethod
    def of(cls, X: Any) -> "OwnColumns | None":
        """Return None for input without columns, such as documents."""
        if isinstance(X, list | tuple) and len(X) and isinstance(X[0], list | tuple):
            X = np.array(X, dtype=object)
        return cls(X) if len(getattr(X, "shape", ())) == 2 else None

    @property
    def text_names(self) -> list[str]:
        """The columns' names as transformers take them."""
        return [f"x{j}" for j in range(self.n_columns)] if self.names is None else list(map(str, self.names))

    def values(self, positions: np.ndarray, column: int) -> np.ndarray:
        """Return some cells as float64, with NaN for gaps. A category is its place in `categories`."""
        cells, categories = self._cells(positions, column), self.categories(column)
        if categories is not None:
            place = {name: at for at, name in enumerate(categories)}
            return np.array([place.get(cell, np.nan) for cell in _as_list(cells)], float)
        values = read_table(cells, self._name, "omit").values
        return (values.toarray() if issparse(values) else values).astype(float).ravel()

    def _cells(self, rows: Any, column: int) -> Any:
        if is_frame(self._values):
            return getattr(self._values, "iloc", self._values)[rows, [column]]
        return take(self._values, rows)[:, [column]]

    def _categories(self, column: int) -> list[Any] | None:
        """Return the distinct values of a column that does not hold numbers."""
        if not is_frame(self._values) and self._values.dtype.kind not in "OUS":
            return None
        cells = self._cells(slice(None), column)
        try:
            read_table(cells, self._name, "omit")
        except ValueError:
            pass
        else:
            return None
        if is_from(cells, "pandas", "DataFrame"):  # an ordered category keeps its order
            found = list(cells.iloc[:, 0].dropna().astype("category").cat.categories)
        else:
            found = sorted({cell for cell in _as_list(cells) if cell is not None and cell == cell}, key=str)
        if len(found) > _MOST_CATEGORIES:
            raise ValueError(
                f"Column {self.text_names[column]!r} of {self._name} holds {len(found):,} different values "
                f"that are not numbers. An axis takes numbers, or up to {_MOST_CATEGORIES} categories."
            )
        return found


def _as_list(cells: Any) -> list[Any]:
    if not is_frame(cells):
        return cells.ravel().tolist()
    return (cells.iloc[:, 0] if hasattr(cells, "iloc") else cells.to_series()).to_list()


def listed(value: Any) -> list[Any]:
    """Return one name or position, or several, as a list."""
    return list(value) if np.iterable(value) and not isinstance(value, str) else [value]


def position_of(feature: Any, d: int, *namings: list[Any] | None) -> int | None:
    """Return the position among `d` columns of a name, or else of an integer."""
    for names in namings:
        if names is not None and feature in names:
            return names.index(feature)
    return int(feature) % d if isinstance(feature, Integral) and -d <= int(feature) < d else None


def names_after(step: Any, names: list[str] | None) -> list[str] | None:
    """Return the names of a transformer's outputs, given those of its inputs, or None if it has none."""
    try:
        return list(step.get_feature_names_out(None if hasattr(step, "feature_names_in_") else names))
    except AttributeError:
        if not is_from(step, "sklearn.compose", "ColumnTransformer"):
            return None
    # One part without names, such as FunctionTransformer(np.log1p), must not cost the others theirs.
    found = []
    for title, part, _ in step.transformers_:
        width = step.output_indices_[title].stop - step.output_indices_[title].start
        own = (width and names_after(part, None)) or list(getattr(part, "feature_names_in_", ()))
        found += [f"{title}__{name}" for name in (own if len(own) == width else range(width))]
    return found


def without_prefixes(names: list[str], steps: list[Any], own: list[str]) -> list[str]:
    """Return names without the ``part__`` that composite transformers put first, where they stay distinct."""
    settings = (key for step in steps for key in getattr(step, "get_params", dict)())
    parts, kept = {word for key in settings for word in key.split("__")}, set(own)

    def stripped(name: str) -> str:
        prefix, mark, rest = name.partition("__")
        return stripped(rest) if mark and prefix in parts and name not in kept else name

    short = [stripped(str(name)) for name in names]
    uses = Counter(short)
    return [
        brief if uses[brief] == 1 or brief == name else f"{brief} ({name.removesuffix('__' + brief)})"
        for name, brief in zip(names, short, strict=True)
    ]


def undoing(transformed: np.ndarray, own: np.ndarray) -> Callable[[Any], np.ndarray] | None:
    """Return the function from a transformed column back to the user's values, if it is an increasing one.

    A ``ColumnTransformer`` has no inverse, so this interpolates between the rows. That is exact for scalers.
    """
    from scipy.interpolate import make_interp_spline

    known = np.isfinite(own) & np.isfinite(transformed)
    transformed, own = transformed[known], own[known]
    knots, first, knot_of = np.unique(transformed, return_index=True, return_inverse=True)
    if len(knots) < 2:
        return None
    slack = _ROUNDING * np.ptp(own)
    if np.diff(own[first]).min() < -slack or np.abs(own - own[first][knot_of]).max() > slack:
        return None
    return make_interp_spline(knots, own[first], k=1)
