"""cuDF frames, imitated with pandas. test_cudf.py has real ones."""

import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from gpuclust import KMeans
from tests.cuda.test_foreign_arrays import X, assert_fits_like
from tests.emulator import emulation, to_device


class DataFrame(pd.DataFrame):
    """cuDF follows pandas, but keeps nulls apart from values."""

    _constructor = property(lambda self: DataFrame)

    def to_cupy(self, dtype=None, copy=False, na_value=None):
        if na_value is None and pd.isna(self.to_numpy()).any():
            raise ValueError("Column must have no nulls.")
        return to_device(self.to_numpy(dtype))


@pytest.fixture
def machine(monkeypatch):
    cudf = SimpleNamespace(DataFrame=DataFrame, Series=type("Series", (), {}))
    monkeypatch.setitem(sys.modules, "cudf", cudf)
    with emulation() as machine:
        yield machine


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
