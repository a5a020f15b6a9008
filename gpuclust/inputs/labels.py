"""Checks users' labels and memberships, and puts them where a back end can read them."""

from collections.abc import Iterable
from numbers import Number
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpuclust.algorithms.indices.partitions import Labelling, Memberships
from gpuclust.backends.arrays import is_from, place_of, to_host
from gpuclust.backends.source import Source
from gpuclust.host.memory import require_host_memory
from gpuclust.inputs.opening import open_data
from gpuclust.inputs.tables import read_table

_FEW_CODES = 256
"""Integers that span no more than this serve as their own codes, gaps and all."""
_FEW_DEVICE_CODES = 1 << 13
"""The same on a GPU, where unused codes cost less than a trip through the host."""


def read_labels(labels: Any, data: Source, ignore_label: Any = None) -> Labelling:
    """Return any hashable labels, one for each row of `data`, as int32 codes."""
    if place_of(labels) == place_of(data.values) == "dask" and labels.dtype.kind in "iu":
        return _partitioned_codes(_one_a_row(labels, data.n_rows), ignore_label)
    if place_of(labels) == "device":
        from gpuclust.backends.cuda import device
        from gpuclust.backends.cuda.indices import integer_codes

        labels = _one_a_row(device.as_device_array(labels), data.n_rows)
        most = max(_FEW_CODES, min(_FEW_DEVICE_CODES, data.n_rows // 8))
        if (
            labels.dtype.kind in "iu"
            and data.executor.name == "cuda"
            and (found := integer_codes(data, labels, most))
        ):
            return Labelling(found[1], len(found[0]), _code_of(ignore_label, found[0]))
    values = _one_a_row(_label_array(labels), data.n_rows)
    names, codes = _integer_codes(values) if values.dtype.kind in "biu" else _other_codes(values)
    return Labelling(codes.astype(np.int32, copy=False), len(names), _code_of(ignore_label, names))


def read_memberships(memberships: Any, backend: str, data: Source | None = None) -> Memberships:
    """Return checked memberships: for the rows of `data`, or on their own."""
    if issparse(memberships):
        n_bytes = memberships.shape[0] * memberships.shape[1] * memberships.dtype.itemsize
        require_host_memory("Dense memberships", n_bytes, "Merge the clusters, or pass a sample of the rows.")
        memberships = memberships.toarray()
    table = read_table(memberships, "memberships")
    n_rows, k = table.values.shape
    turn = "Pass a row for each object and a column for each cluster; scikit-fuzzy's u needs u.T."
    if data is not None and n_rows != data.n_rows:
        raise ValueError(f"X has {data.n_rows} rows, but memberships has shape {(n_rows, k)}. {turn}")
    if k < 2:
        raise ValueError(f"memberships has one column, but an index needs at least 2 clusters. {turn}")
    own = open_data(table, backend=backend)
    if data is None:
        checked = Memberships(own, own.values)
    else:
        checked = Memberships(
            data, table.values if table.place == place_of(data.values) else to_host(table.values)
        )
    if (row := checked.sums.bad_row) is not None:
        shares = to_host(table.values[row : row + 1]).astype(np.float64)
        fault = "has a negative entry" if shares.min() < 0 else f"sums to {shares.sum():.6g}, not 1"
        raise ValueError(f"In memberships, row {row} {fault}. {turn}")
    return checked


def _label_array(labels: Any) -> np.ndarray:
    if isinstance(labels, list | tuple):
        kinds = set(map(type, labels))
        # NumPy would make 1 and "1" equal, and tuples a second axis.
        if not all(issubclass(kind, Number | np.bool_ | list | np.ndarray) for kind in kinds):
            return np.fromiter(labels, object, len(labels))
    if np.ma.is_masked(labels):
        raise _missing(int(np.ma.getmaskarray(labels).argmax()))
    return to_host(labels)


def _one_a_row(labels: Any, n_rows: int) -> Any:
    if labels.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"labels must have one entry for each of the {n_rows} rows of X; got shape {labels.shape}."
        )
    return labels.reshape(n_rows)


def _integer_codes(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    low, high = int(values.min()), int(values.max())
    if high - low > 4 * len(values):
        return _other_codes(values)
    # Subtraction that wraps round in int32 still gives the small differences.
    codes = values.astype(np.int32, order="C", copy=False)
    if low:
        codes = codes - np.array(low & 0xFFFFFFFF).astype(np.int32)
    if high - low < _FEW_CODES:
        return list(range(low, high + 1)), codes
    used = np.bincount(codes) > 0
    names = [low + code for code in np.flatnonzero(used).tolist()]
    return names, codes if used.all() else (used.cumsum(dtype=np.int32) - 1).take(codes)


def _other_codes(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    if values.dtype.kind in "iufmM":
        if values.dtype.kind not in "iu" and np.isnan(values).any():
            raise _missing(int(np.isnan(values).argmax()))
        distinct = np.unique(values)
        return list(distinct), np.searchsorted(distinct, values)
    items = values.tolist()
    try:
        code_of = {name: code for code, name in enumerate(dict.fromkeys(items))}
    except TypeError as error:
        raise TypeError(f"labels must be hashable values, such as integers or strings: {error}.") from None
    codes = np.fromiter(map(code_of.__getitem__, items), np.int32, len(items))
    for name, code in code_of.items():
        if is_from(name, "pandas.api.typing", "NAType") or name != name:
            raise _missing(int((codes == code).argmax()))
    return list(code_of), codes


def _partitioned_codes(labels: Any, ignore_label: Any) -> Labelling:
    distinct = to_host(np.unique(labels))
    codes = labels.map_blocks(distinct.searchsorted, dtype=np.intp).astype(np.int32)
    return Labelling(codes, len(distinct), _code_of(ignore_label, distinct.tolist()))


def _code_of(label: Any, names: Iterable[Any]) -> int:
    """Return the code of a label, or −1 if it is None or absent."""
    try:
        return -1 if label is None else {name: code for code, name in enumerate(names)}.get(label, -1)
    except TypeError:
        raise ValueError(f"ignore_label must be one label, such as -1; got {label!r}.") from None


def _missing(row: int) -> ValueError:
    return ValueError(
        f"labels contains NaN or a missing value, first at row {row}. Give such rows a label of their own, "
        "and pass that as ignore_label."
    )
