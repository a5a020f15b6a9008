"""bfloat16 rows, for which NumPy needs ml_dtypes."""

import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.cuda.test_foreign_arrays import TORCH, assert_fits_a_tensor
from tests.cuda.test_rows import assert_same_rows_in_every_layout
from tests.emulator import emulation, to_device
from tests.test_inputs import PIXELS, assert_gives_the_clean_arrays_bits


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_gives_the_bits_of_float32(backend, metric):
    assert_gives_the_clean_arrays_bits(lambda: PIXELS.astype(bfloat16), "f4", metric)


@pytest.mark.parametrize("place", [np.asarray, to_device])
def test_every_layout_on_the_device(cuda, place):
    assert_same_rows_in_every_layout(bfloat16, place)


def test_an_imitated_tensor(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", TORCH)
    with emulation() as machine:
        assert_fits_a_tensor(bfloat16, machine)
