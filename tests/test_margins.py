"""Margins spare rows, and never change a label."""

import numpy as np
import pytest

from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.backends.dense import read_only
from gpuclust.backends.numba import margins, team_run
from gpuclust.backends.numba.labelling import search
from gpuclust.backends.steps.runs import HostRun, Stopping
from gpuclust.inputs.opening import open_data
from tests.helpers import assert_close, blobs


def follow(rows, path):
    """Check the labels at each of some centres, and return how many rows each pass searched."""
    rows, (_, k, d), counts = read_only(rows), path.shape, []
    labels, left, last, drift = margins.blank_margins(len(rows), path[0])
    for centers in path:
        margins.aim_at(centers, margins.margin_errors(d, rows.dtype), last, drift)
        spare = margins.margin_buffers(k, d, rows.dtype)
        counts.append(margins.relabel(rows, last, drift, labels, left, spare, None))
        assert np.array_equal(labels, search(rows, centers)[0])
    return counts


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "d", "k"), [(3, 1, 1), (4_099, 1, 2), (2_048, 4, 5), (5_003, 21, 11)])
@pytest.mark.parametrize("kind", ["normal", "grid", "far from 0", "underflowing"])
def test_centres_that_wander_and_jump(kind, n, d, k, dtype):
    rng = np.random.default_rng(n)
    sizes = 10.0 ** rng.integers(-8, 1, (40, 1, 1)) * (rng.random((40, k, 1)) < 0.7)
    rows, path = rng.standard_normal((n, d)), (rng.standard_normal((40, k, d)) * sizes).cumsum(axis=0)
    change = {
        "normal": lambda values: values,
        "grid": np.round,
        "far from 0": lambda values: values + 0.01 / np.finfo(dtype).eps,
        "underflowing": lambda values: values * np.sqrt(np.finfo(dtype).tiny) * 2.0**-10,
    }[kind]
    follow(change(rows).astype(dtype), change(path + rng.standard_normal((k, d))).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_moves_so_small_that_only_rounding_changes_labels(dtype):
    rng, bit = np.random.default_rng(0), np.finfo(dtype).eps
    path = bit * (rng.standard_normal((2, 30)) + rng.standard_normal((100, 2, 30)).cumsum(axis=0) / 100)
    follow(rng.standard_normal((3_000, 30)).astype(dtype), path.astype(dtype))


def test_small_moves_leave_most_rows_unread():
    rows = blobs(10_000, 20, 4)[0]
    counts = follow(rows, rows[:4] + np.arange(5)[:, None, None] * 1e-4)
    assert counts[0] >= len(rows) > 50 * max(counts[1:])


@pytest.mark.parametrize("weighted", [False, True])
def test_a_team_keeps_its_margins_between_calls_and_over_a_refill(weighted, monkeypatch):
    monkeypatch.setattr(team_run, "CALL_WORK", 6_000_000)  # a few steps a call
    X = np.random.default_rng(0).random((20_011, 11))
    weights = np.random.default_rng(1).integers(0, 4, len(X)) if weighted else None
    batch = X[:18].reshape(2, 9, 11).copy()
    batch[1, 4] = batch[1, 2]  # an empty cluster
    ours, expected = (
        lloyd(open_data(X, backend=name, sample_weight=weights), batch, Stopping(31, -1.0))
        for name in ("numba", "numpy")
    )
    assert not isinstance(ours, HostRun) and ours.bounded
    assert_close(ours.centers, expected.centers, 1e-10)
