"""Turns whatever holds a user's rows into a 2-D array of real numbers, copying as little as possible."""

import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from gpuclust.backends.arrays import Place, is_device_sparse, is_from, place_of, to_host
from gpuclust.backends.space import working_dtype
from gpuclust.host.threads import split_rows
from gpuclust.inputs.limits import MAX_FEATURES, MAX_ROWS

TRANSPOSE_HINT = "Rows are objects and columns are features: if your objects are the columns, pass X.T."


@dataclass
class Table:
    """A user's rows, with the right shape and dtype. Their values are not yet checked."""

    values: Any
    place: Place = "host"
    columns: list[Any] | None = None
    may_copy: bool = True
    """False for a file on disk, and for values that are already our one copy."""
    name: str = "X"
    nan_policy: str | None = None
    """None where the caller has no such option."""

    def cell_error(self, row: int, column: int, fault: str) -> ValueError:
        """Return the error for a missing or infinite value."""
        label = self.column_label(column)
        advice = "Drop such rows or fill them in, for example with sklearn.impute.SimpleImputer."
        if "NaN" in fault and self.nan_policy == "omit":
            advice = f'nan_policy="omit" does not take sparse input. Pass {self.name}.toarray(). Or: {advice}'
        elif "NaN" in fault and self.nan_policy and not issparse(self.values):
            advice += ' Or give the clusterer nan_policy="omit", which leaves missing cells out.'
        return ValueError(f"{self.name} contains {fault}, first at row {row}, column {label}. {advice}")

    def column_label(self, column: int) -> str:
        """Return a column's position, with its name if it has one."""
        return f"{column}" if self.columns is None else f"{column} ({self.columns[column]!r})"

    def check_column_order(self, expected: list[Any] | None, owner: str) -> None:
        """Raise if these are the `expected` columns, those of `owner`, in another order."""
        if not (self.columns and expected):
            return
        ours, theirs = list(map(str, self.columns)), list(map(str, expected))
        for given, wanted in zip(ours, theirs, strict=True) if sorted(ours) == sorted(theirs) else ():
            if given != wanted:
                raise ValueError(
                    f"{self.name} has column {given!r} where {owner} has {wanted!r}. Pass them in one order."
                )


def read_table(X: Any, name: str = "X", nan_policy: str | None = None) -> Table:
    """Return `X` as a table, or raise an error that says what to pass instead."""
    if isinstance(X, Table):
        return X
    table = Table(X, place_of(X), name=name, nan_policy=nan_policy)
    if type(X) is np.ndarray:
        table.may_copy = not _is_mapped(X)
    elif issparse(X) or is_device_sparse(X):
        _read_sparse(table, X)
    elif table.place == "dask":
        _check_dimensions(table)
        if issparse(X._meta) or is_device_sparse(X._meta):
            raise TypeError(
                f"{name} is a Dask array of sparse chunks. Pass {name}.compute(), which stays sparse."
            )
        from gpuclust.backends.dask.chunks import row_chunks

        if np.ma.isMaskedArray(X._meta) and nan_policy == "omit":
            X = X.map_blocks(_masked_as_nan, meta=_masked_as_nan(X._meta))
        table.values = row_chunks(X)
    elif table.place == "device":
        from gpuclust.backends.cuda import device

        if is_from(X, "cudf", "DataFrame"):
            table.columns = list(X.columns)
            _column_dtype(table, list(X.dtypes))
        table.values = device.as_device_array(X)
    elif is_from(X, "pandas", "DataFrame") or is_from(X, "polars", "DataFrame"):
        _read_frame(table, X)
    else:
        _read_array(table, X)
    _check_dimensions(table)
    _check_size(table)
    _check_dtype(table)
    return table


def read_dense(X: Any, name: str) -> Table:
    """Return `read_table` of a few points, such as centres, which are dense whatever holds them."""
    table = read_table(X, name)
    if issparse(table.values):
        table.values, table.place = table.values.toarray(), "host"
    return table


def _read_sparse(table: Table, X: Any) -> None:
    """Make a host CSR array with sorted, distinct and non-zero entries. It is a copy only if need be."""
    _check_dimensions(table)
    _check_dtype(table)
    if is_device_sparse(X):
        table.place, X = "device", X.get()
    if X.format in ("csr", "csc"):
        try:  # on a second header, as the check may rewrite attributes
            type(X)((X.data, X.indices, X.indptr), X.shape).check_format()
        except ValueError as error:
            raise ValueError(f"{table.name} is a damaged sparse matrix: {error}.") from None
    matrix = csr_array(X)
    arrays = matrix.data, matrix.indices, matrix.indptr
    if not (matrix.has_canonical_format and matrix.data.all() and all(a.flags.contiguous for a in arrays)):
        matrix = matrix.copy() if X.format == "csr" else matrix
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    table.values = matrix


def _read_array(table: Table, X: Any) -> None:
    if is_from(X, "polars", "LazyFrame"):
        raise TypeError(f"{table.name} is a lazy frame. Pass {table.name}.collect().")
    if is_from(X, "dask.dataframe", "DataFrame"):
        raise TypeError(f"{table.name} is a Dask frame. Pass {table.name}.to_dask_array().")
    try:
        if isinstance(X, list | tuple) and any(map(np.ma.isMaskedArray, X[:1])):
            X = np.ma.array(X)  # numpy.asarray would drop the masks
        table.values = to_host(X)
    except ValueError as error:
        raise ValueError(
            f"{table.name} is ragged: its rows differ in length. Pass rows that all have the same features."
        ) from error
    table.may_copy = not _is_mapped(table.values)
    if table.values.ndim == 2 and np.ma.is_masked(X) and table.nan_policy == "omit":
        table.values, table.may_copy = _masked_as_nan(X), False
    elif table.values.ndim == 2 and np.ma.is_masked(X):
        row, column = divmod(int(np.ma.getmaskarray(X).argmax()), X.shape[1])
        raise table.cell_error(row, column, "a masked (NaN) entry")


def _is_mapped(values: Any) -> bool:
    """Return whether an array is a view of a file."""
    while isinstance(values, (np.ndarray, memoryview)):
        values = values.base if isinstance(values, np.ndarray) else values.obj
    return isinstance(values, mmap.mmap)


def _masked_as_nan(values: Any) -> np.ndarray:
    return np.where(np.ma.getmask(values), np.float32("nan"), np.asarray(values))


def _read_frame(table: Table, frame: Any) -> None:
    table.columns = list(frame.columns)
    pandas = is_from(frame, "pandas", "DataFrame")
    if pandas:
        frame = frame.infer_objects() if any(dtype.kind == "O" for dtype in frame.dtypes) else frame
        dtypes = [_pandas_dtype(frame, column, dtype) for column, dtype in enumerate(frame.dtypes)]
    else:
        dtypes = [_polars_dtype(column) for column in frame.head(0)]
    dtype = _column_dtype(table, dtypes)
    rows = frame.iloc if pandas else frame
    first, again = rows[:2].to_numpy(), rows[:2].to_numpy()
    if frame.shape[1] and first.dtype.kind in "biuf" and np.may_share_memory(first, again):
        table.values = frame.to_numpy()
        return
    # pandas replaces pd.NA among objects only while they stay objects.
    through = object if pandas and any(kind == np.dtype(object) for kind in set(frame.dtypes)) else dtype
    # Copying straight to rows of the working dtype keeps this the only copy.
    table.values, table.may_copy = np.empty(frame.shape, dtype), False
    for part in split_rows(len(frame), max(4096, (1 << 20) // max(frame.shape[1], 1))):
        piece = rows[part]
        table.values[part] = piece.to_numpy(through, na_value=np.nan) if pandas else piece.to_numpy()


def _pandas_dtype(frame: Any, column: int, dtype: Any) -> Any:
    if isinstance(dtype, np.dtype) and dtype.kind == "O":
        from pandas.api.types import infer_dtype

        numbers = ("boolean", "decimal", "floating", "integer", "integer-na", "mixed-integer-float", "empty")
        return np.dtype(float) if infer_dtype(frame.iloc[:, column].dropna()) in numbers else dtype
    # Nullable, Arrow and sparse columns name the NumPy type that they stand for.
    return dtype.subtype if is_from(dtype, "pandas", "SparseDtype") else getattr(dtype, "numpy_dtype", dtype)


def _polars_dtype(column: Any) -> Any:
    if column.dtype.is_decimal():
        return np.dtype(float)
    return (
        column.to_numpy().dtype
        if column.dtype.is_numeric() or str(column.dtype) == "Boolean"
        else column.dtype
    )


def _column_dtype(table: Table, dtypes: list[Any]) -> np.dtype:
    for column, dtype in zip(table.columns or (), dtypes, strict=True):
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
            raise ValueError(
                f"Column {column!r} of {table.name} holds {dtype}, not real numbers. "
                "Drop it, make it the index, or encode it as numbers."
            )
    return np.result_type(np.float32, *{working_dtype(dtype) for dtype in dtypes})


def _check_dimensions(table: Table) -> None:
    name, shape = table.name, table.values.shape
    if len(shape) == 1 and table.values.dtype.names:
        raise ValueError(f"{name} is a structured array. Pass pandas.DataFrame({name}).")
    if len(shape) == 1:
        nested = (
            table.place == "host" and table.values.dtype.kind == "O" and shape[0] and np.ndim(table.values[0])
        )
        raise ValueError(
            f"Expected 2D array, got 1D array of shape {shape}. Reshape your data: "
            + (
                f"pass numpy.stack({name}), which needs rows of one length."
                if nested
                else f"pass {name}.reshape(-1, 1) for one feature, or {name}.reshape(1, -1) for one row."
            )
        )
    if len(shape) != 2:
        advice = (
            f"Pass {name}.reshape(-1, {shape[-1]}) if the last axis holds the features, "
            f"{name}.reshape(-1, 1) to cluster single values, or {name}.reshape({shape[0]}, -1) for items."
            if shape
            else "Pass an array or a frame of shape (rows, features); load files with pandas or NumPy."
        )
        raise ValueError(f"Expected 2D array, got {len(shape)}D input of shape {shape}. {advice}")


def _check_size(table: Table) -> None:
    shape = table.values.shape
    if 0 in shape:
        raise ValueError(
            f"Found array with 0 {'feature' if shape[0] else 'sample'}(s) (shape={shape}) while a minimum of "
            f"1 is required. Pass an {table.name} that is not empty."
        )
    if shape[0] > MAX_ROWS:
        raise ValueError(f"{table.name} has {shape[0]:,} rows; the limit is {MAX_ROWS:,}.")
    if shape[1] > MAX_FEATURES:
        raise ValueError(
            f"{table.name} has {shape[1]:,} features; the limit is {MAX_FEATURES:,}. {TRANSPOSE_HINT}"
        )


def _check_dtype(table: Table) -> None:
    dtype = table.values.dtype
    if dtype.kind in "biuf" or dtype.name == "bfloat16":
        return
    if dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass the real and imaginary parts as separate columns.")
    if dtype.kind != "O" or table.place != "host":
        raise ValueError(f"{table.name} holds {dtype}, not real numbers. Convert it, as with .astype(float).")
    try:
        table.values, table.may_copy = table.values.astype(np.float64, order="C"), False
    except (TypeError, ValueError):
        numbers = np.empty(table.values.shape)
        for (row, column), value in np.ndenumerate(table.values):
            try:
                numbers[row, column] = np.nan if is_from(value, "pandas.api.typing", "NAType") else value
            except (TypeError, ValueError) as error:
                raise type(error)(f"{table.name}, row {row}, column {column}: {error}") from None
        table.values, table.may_copy = numbers, False
