"""Polars frames and series."""

import numpy as np
import polars as pl
import pytest

from tests import test_inputs as inputs
from tests import test_metrics_hard_inputs as labelled
from tests.frames import assert_columns_must_match_at_predict, assert_sets_output
from tests.test_inputs import CALLS, PIXELS, spoiled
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


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("form", FORMS)
def test_any_frame_gives_the_clean_arrays_bits(backend, form, metric):
    inputs.assert_gives_the_clean_arrays_bits(*FORMS[form], metric)


def test_booleans(backend):
    inputs.assert_reads_booleans(pl.DataFrame)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("case", BAD)
def test_bad_frames_are_explained(case, call):
    with pytest.raises(ValueError, match=BAD[case][1]):
        CALLS[call](BAD[case][0])


def test_columns_must_match_at_predict():
    assert_columns_must_match_at_predict(pl.DataFrame)


def test_set_output():
    assert_sets_output("polars", pl.DataFrame)


def test_labels():
    assert_all_indices(labelled.X, pl.Series(labelled.named(*"abcd")), 1e-10, labelled.EXPECTED)


@pytest.mark.filterwarnings("error")
def test_plots():
    assert_draws_rows_held_by(lambda X: pl.DataFrame(X, schema=["a", "b"]))
