"""Other libraries' device arrays, imitated as they document themselves. test_hardware.py has real tensors."""

import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pandas as pd
import pytest

from gpuclust import KMeans
from tests.emulator import emulation, stand_in, to_device, to_host
from tests.helpers import blobs

X = blobs(2000, 3, 3, dtype="float32")[0]


@dataclass
class Tensor:
    array: object
    requires_grad: bool = False

    @property
    def dtype(self):
        return f"torch.{self.array.dtype.name}"

    def detach(self):
        return replace(self, requires_grad=False)

    def view(self, dtype):
        return replace(self, array=self.array.view(dtype))

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
        return self.array


class DataFrame(pd.DataFrame):
    """cuDF follows pandas, but keeps nulls apart from values."""

    _constructor = property(lambda self: DataFrame)

    def to_cupy(self, dtype=None, copy=False, na_value=None):
        if na_value is None and pd.isna(self.to_numpy()).any():
            raise ValueError("Column must have no nulls.")
        return to_device(self.to_numpy(dtype))


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, int16=np.int16))
    monkeypatch.setitem(
        sys.modules, "cudf", SimpleNamespace(DataFrame=DataFrame, Series=type("Series", (), {}))
    )
    with emulation() as machine:
        yield machine


def assert_fits_like(foreign, rows, machine):
    model = KMeans(3, init=X[:3]).fit(foreign)
    assert machine.counts["downloads_bytes"] < len(X)
    assert np.array_equal(to_host(model.labels_), KMeans(3, init=X[:3], backend="numpy").fit(rows).labels_)
    return model


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_tensor_that_requires_grad_on_another_device(dtype, machine):
    with stand_in.cuda.Device(1):
        tensor = Tensor(to_device(X.astype(dtype)), requires_grad=True)
    assert assert_fits_like(tensor, X.astype(dtype), machine).cluster_centers_.dtype == np.float32


def test_a_cudf_frame(machine):
    assert assert_fits_like(DataFrame(X, columns=list("abc")), X, machine).feature_names_in_.tolist() == [
        "a",
        "b",
        "c",
    ]
    holed = X.copy()
    holed[7, 1] = np.nan
    with pytest.raises(ValueError, match=r"row 7.*'b'"):
        KMeans(3).fit(DataFrame(holed, columns=list("abc")))


def test_a_tensor_without_cupy():
    tensor = Tensor(to_device(X))
    with (
        emulation(cupy_major=None),
        pytest.raises(RuntimeError, match=r"input is on a GPU.*gpuclust\[cuda12\]"),
    ):
        KMeans(3).fit(tensor)
