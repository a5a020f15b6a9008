"""The steps of the k-means search on sparse and gapped rows, against their dense definitions."""

from unittest.mock import patch

import numpy as np
import pytest
from scipy.sparse import csr_array

from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.backends.gapped import GappedSource, gaps_of
from gpuclust.backends.numba.gapped_lloyd import GappedStart, GappedTeamRun
from gpuclust.backends.numba.gapped_screen import GappedScreen
from gpuclust.backends.numba.integer_screen import MOST_FEATURES
from gpuclust.backends.steps.centers import label_rows
from gpuclust.backends.steps.regrouping import cut_clusters, move_locally
from gpuclust.backends.steps.runs import Stopping, move_centers
from gpuclust.inputs.opening import open_data
from gpuclust.inputs.tables import read_table
from tests.helpers import assert_close, blobs


@pytest.mark.parametrize("k", [5, 37])
@pytest.mark.parametrize("kind", ["sparse", "gapped"])
def test_moves_and_cuts_are_those_of_dense_rows(backend, kind, k):
    X, weights = np.maximum(blobs(150, 19, 3, spread=4)[0], 0), np.random.default_rng(0).uniform(0, 2, 150)
    dense = open_data(X, backend="numpy", sample_weight=weights)
    data = open_data(csr_array(X) if kind == "sparse" else X, backend=backend, sample_weight=weights)
    data = data if kind == "sparse" else GappedSource(data)  # without a gap, partial distances are whole ones
    centers = (X[:k] + X[k : 2 * k] + X[-k:]) / 3
    labels = dense.run(label_rows, centers)
    masses = np.where(np.bincount(labels, minlength=k) > 0, np.bincount(labels, weights, k), np.inf)
    everyone = (np.arange(k)[:, None] + np.arange(k)).astype(np.int32) % k

    found, expected = (rows.run(move_locally, labels, everyone, centers, masses) for rows in (data, dense))
    assert np.array_equal(found[0], expected[0]) and (found[0] != labels).any()
    assert_close(found[1].total, expected[1].total, 1e-10, 1e-10)
    assert_close(found[2], expected[2])
    labels, means = expected[0], move_centers(centers, expected[1], unit_length=False)
    found, expected = (vars(rows.run(cut_clusters, labels, means)) for rows in (data, dense))
    several = np.bincount(labels, minlength=k) > 1  # a lone row is on either side by rounding
    for name in expected:
        assert_close(found[name][several], expected[name][several], 1e-9, 1e-9)


def holed(X, share, seed=0):
    X = X.copy()
    X[:, 1:][np.random.default_rng(seed).random((len(X), X.shape[1] - 1)) < share] = np.nan
    return open_data(read_table(X, nan_policy="omit"), backend="numba")


@pytest.mark.skipif(not MOST_FEATURES, reason="the screen needs AVX2")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("d", "k", "share"), [(24, 13, 0.1), (47, 70, 0.6), (301, 34, 0.3), (33, 12, 0.97)])
@pytest.mark.parametrize("shape", ["uniform", "grid", "heavy tails", "far apart", "near ties", "units"])
def test_the_screen_of_gapped_rows_changes_no_bit(shape, d, k, share, dtype):
    rng = np.random.default_rng(d)
    X = {
        "grid": lambda: rng.integers(0, 2, (2001, d)),
        "heavy tails": lambda: rng.standard_cauchy((2001, d)) ** 3,
        "far apart": lambda: rng.random((2001, d)) + 1e5 * rng.integers(0, 3, (2001, 1)),
        "units": lambda: rng.random((2001, d)) * 10 ** rng.uniform(-4, 4, d),
    }.get(shape, lambda: rng.random((2001, d)))().astype(dtype)
    first = X[:k].copy()
    if shape == "near ties":
        X[:] = (first[rng.integers(0, k // 2, len(X))] + first[rng.integers(k // 2, k, len(X))]) / 2
        X += (rng.standard_normal(X.shape) * 10 ** rng.uniform(-7, -2, (len(X), 1))).astype(dtype)
    screened, direct = holed(X, share), holed(X, share)
    direct.inner.kept(GappedScreen).pays = False
    starts = [GappedStart(data.inner) for data in (screened, direct)]
    first = screened.space.centers_to_working(first)
    # A jump, a step too small to use up most margins, none at all, and then Lloyd's own.
    path = [first[::-1].copy(), first, first * first.dtype.type(1.0001), first, first]
    for step in range(9):
        screened.inner.kept(GappedScreen).pays = True
        sums = [start.step(path[step]) for start in starts]
        assert np.array_equal(starts[0].state[0], screened.run(label_rows, path[step]))
        assert np.array_equal(sums[0].total, sums[1].total)
        path.append(move_centers(path[step][None], sums[0], unit_length=False)[0])
    assert screened.inner.kept(GappedScreen).kept[2].any()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_team_takes_the_gapped_steps_of_the_definition_over_several_calls(metric):
    X, weights = blobs(20_011, 5, 4, spread=4)[0], np.random.default_rng(0).integers(0, 3, 20_011)
    batch = X[:14].reshape(2, 7, 5).copy()
    batch[1, 4] = batch[1, 2]  # an empty cluster
    X[:, 2:][np.random.default_rng(1).random((len(X), 3)) < 0.4] = X[X[:, 0] > X[:, 0].mean(), 4] = np.nan
    ours, expected = (
        open_data(read_table(X, nan_policy="omit"), backend=name, metric=metric, sample_weight=weights)
        for name in ("numba", "numpy")
    )
    batch = ours.space.rows_to_working(batch.reshape(14, 5)).reshape(batch.shape)
    with patch.object(GappedTeamRun, "most_steps", return_value=3) as limit:
        found, reference = (lloyd(data, batch, Stopping(18, -1.0, True)) for data in (ours, expected))
    assert limit.called
    assert_close(np.array(found.paths[0]), np.array(reference.paths[0]), 1e-9, 1e-12)
    assert_close(np.array(found.paths[1][:19]), np.array(reference.paths[1]), 1e-9, 1e-12)


def test_gapped_rows_move_only_among_their_candidates():
    X, weights = blobs(900, 21, 3, spread=4)[0], np.random.default_rng(0).uniform(0, 2, 900)
    dense, data = (open_data(X, backend=name, sample_weight=weights) for name in ("numpy", "numba"))
    centers = (X[:11] + X[11:22] + X[-11:]) / 3
    labels, few = dense.run(label_rows, centers), (np.arange(11)[:, None] + [0, 3, 4]).astype(np.int32) % 11
    masses = np.where(np.bincount(labels, minlength=11) > 0, np.bincount(labels, weights, 11), np.inf)
    labels = (labels + 1) % 11
    found, expected = (
        rows.run(move_locally, labels, few, centers, masses) for rows in (GappedSource(data), dense)
    )
    assert np.array_equal(found[0], expected[0]) and (found[0] != labels).any()
    assert_close(found[2], expected[2])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation"])
def test_the_compiled_scan_of_gaps_is_the_definition(metric, order):
    X = np.random.default_rng(0).choice([np.nan, np.nan, 0, 1e-30, -2], (700, 5)).astype(np.float32, order)
    X[:, 3] = np.nan
    for bad_cell in (None, (400, 2)):
        ours, expected = (gaps_of(X, 0, metric, name) for name in ("numba", "numpy"))
        assert np.array_equal(ours.void, expected.void) and len(ours.void)
        assert ours.extent.bad_cell == expected.extent.bad_cell == bad_cell and ours.extent.has_tiny
        assert np.array_equal(
            [ours.extent.low, ours.extent.high], [expected.extent.low, expected.extent.high]
        )
        X[400, 2] = -np.inf
