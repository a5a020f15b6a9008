"""Polars frames and series."""

import numpy as np
import polars as pl
import pytest

from tests import test_metrics_hard_inputs as labelled
from tests.frames import FrameTests
from tests.test_gapped import assert_missing_cells_count
from tests.test_inputs import PIXELS, spoiled
from tests.test_metrics import assert_all_indices
from tests.test_plot import assert_draws_rows_held_by

FRAME = pl.DataFrame(PIXELS)
FORMS = {
    "plain": (lambda: pl.DataFrame(PIXELS), "f4"),
    "mixed": (lambda: FRAME.cast({"column_0": pl.Decimal(9, 2), "column_1": pl.Int64}), "f8"),
}
BAD = {
    "null": (pl.DataFrame(spoiled(np.nan), nan_to_null=True).cast(pl.Int32), "row 7, column 2"),
    "text": (FRAME.with_columns(name=pl.lit("x")), "'name'"),
    "date": (FRAME.with_columns(when=pl.date(2020, 1, 1)), "'when'"),
}


class TestFrames(FrameTests):
    library, forms, bad = pl, FORMS, BAD


def test_labels():
    assert_all_indices(labelled.X, pl.Series(labelled.named(*"abcd")), 1e-10, labelled.EXPECTED)


@pytest.mark.filterwarnings("error")
def test_plots():
    assert_draws_rows_held_by(lambda X: pl.DataFrame(X, schema=["a", "b"]))


def test_nulls_count_as_missing_cells():
    assert_missing_cells_count(lambda X: pl.DataFrame(X).fill_nan(None).cast(pl.Int32))
