"""Device tensors, imitated as torch documents them. test_torch.py has real ones."""

import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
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


TORCH = SimpleNamespace(Tensor=Tensor, int16=np.int16)


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", TORCH)
    with emulation() as machine:
        yield machine


def assert_fits_like(foreign, rows, machine):
    model = KMeans(3, init=X[:3]).fit(foreign)
    assert machine.counts["downloads_bytes"] < len(X)
    assert np.array_equal(to_host(model.labels_), KMeans(3, init=X[:3], backend="numpy").fit(rows).labels_)
    return model


def assert_fits_a_tensor(dtype, machine):
    with stand_in.cuda.Device(1):
        tensor = Tensor(to_device(X.astype(dtype)), requires_grad=True)
    assert assert_fits_like(tensor, X.astype(dtype), machine).cluster_centers_.dtype == np.float32


def test_a_tensor_that_requires_grad_on_another_device(machine):
    assert_fits_a_tensor(np.float32, machine)


def test_a_tensor_without_cupy():
    tensor = Tensor(to_device(X))
    with (
        emulation(cupy_major=None),
        pytest.raises(RuntimeError, match=r"input is on a GPU.*gpuclust\[cuda12\]"),
    ):
        KMeans(3).fit(tensor)
