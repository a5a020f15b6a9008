"""nearest_neighbors against brute force in float64."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpuclust.metrics import nearest_neighbors
from tests.emulator import to_device, to_host
from tests.helpers import assert_close, blobs


def assert_exact(X, count, queries=None, metric="euclidean", atol=0.0, **options):
    """Ties are judged by distance: the rows named must be distinct, and as near as the nearest are."""
    distances, indices = nearest_neighbors(X, count, queries, metric, **options)
    asking = X if queries is None else queries
    table = cdist(asking.astype(float), X.astype(float), "cityblock" if metric == "manhattan" else metric)
    if queries is None:
        np.fill_diagonal(table, np.inf)
    expected = np.sort(table, axis=1)[:, :count]
    rtol = 2e-5 if distances.dtype == np.float32 else 1e-12
    assert_close(distances, expected, rtol, atol)
    assert_close(np.take_along_axis(table, indices, axis=1), expected, rtol, atol)
    assert indices.dtype == np.int64
    assert (np.diff(np.sort(indices, axis=1)) > 0).all()
    assert (np.diff(distances) >= 0).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("d", [1, 2, 5, 8, 37])
def test_equals_brute_force(backend, size, d, dtype):
    X = blobs(size(700, 2300), d, 6, dtype=dtype)[0]
    assert_exact(X, 10)
    assert_exact(X[200:], 3, X[:301] + 1)
    assert_exact(X, 4, X[:1])


@pytest.mark.parametrize("d", [3, 20])
@pytest.mark.parametrize("metric", ["sqeuclidean", "manhattan", "cosine", "correlation"])
def test_metrics(backend, metric, d):
    X = blobs(330, d, 3)[0]
    assert_exact(X, 7, metric=metric, atol=1e-14)
    assert_exact(X[:200], 7, X[200:], metric=metric, atol=1e-14)


@pytest.mark.parametrize("d", [2, 6, 12])
def test_copies_are_neighbours_but_the_row_itself_is_not(backend, d):
    X = np.random.default_rng(0).integers(2, size=(600, d), dtype=np.uint8)
    assert_exact(X, 10)
    assert_exact(np.ones((300, d)), 5)


@pytest.mark.parametrize("d", [2, 9])
def test_every_other_row(backend, d):
    assert_exact(blobs(150, d, 2)[0], 149)


@pytest.mark.parametrize("d", [2, 24])
def test_tight_float32_clusters_far_apart(backend, d):
    X = np.random.default_rng(0).normal(size=(400, d))
    X[:200] *= 1e-3
    X[200:] += 1e6
    assert_exact(X.astype(np.float32), 5)


@pytest.mark.parametrize("d", [2, 24])
@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_units(backend, d, unit):
    assert_exact((blobs(200, d, 3)[0] * unit).astype(np.float32), 5)


@pytest.mark.parametrize(("n_queries", "d"), [(1, 30), (150, 30), (150, 3)])
def test_many_rows_are_searched_range_by_range(backend, monkeypatch, n_queries, d):
    monkeypatch.setattr("gpuclust.backends.steps.neighbors._STREAMED_VALUES", 300 * d)
    X = blobs(1500, d, 4, dtype=np.float16)[0]
    assert_exact(X, 3, X[:n_queries] + 1, metric="cosine", atol=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("n", "d", "count"), [(128, 1, 127), (129, 2, 128), (4_097, 2, 1), (2_063, 3, 40), (2_500, 8, 9)]
)
def test_the_compiled_tree_breaks_ties_by_row_number(n, d, count, dtype):
    rng = np.random.default_rng(n)
    X, queries = (rng.integers(-spread, spread, (n, d)).astype(dtype) for spread in (4, 9))
    for metric, name in (("sqeuclidean", "sqeuclidean"), ("manhattan", "cityblock")):
        for asking in (None, queries[:131]):
            table = cdist(X if asking is None else asking, X, name)
            if asking is None:
                np.fill_diagonal(table, np.inf)
            expected = np.argsort(table, axis=1, kind="stable")[:, :count]
            distances, indices = nearest_neighbors(X, count, asking, metric, backend="numba")
            assert np.array_equal(indices, expected)
            assert np.array_equal(distances, np.take_along_axis(table, expected, axis=1))


def test_half_a_million_copies_are_not_all_compared():
    X = np.random.default_rng(0).integers(2, size=(1_000_000, 1)).astype(np.float32)
    distances, indices = nearest_neighbors(X, 3, X[:300_000] + 0.25, backend="numba")
    firsts = np.array([np.flatnonzero(value == X)[:3] for value in (0, 1)])
    assert (distances == 0.25).all() and np.array_equal(indices, firsts[X[:300_000, 0].astype(int)])


def test_thousands_of_copies_in_a_tree():
    X = blobs(2500, 2, 2)[0]
    X[300:] = X[0]
    assert_exact(X, 4, backend="numpy")
    assert_exact(X, 4, X[:400] + 0.01, backend="numpy")


def test_too_many_neighbours_warns(backend):
    X = blobs(6, 2, 2)[0]
    with pytest.warns(UserWarning, match="n_neighbors=6 .* using 5"):
        assert nearest_neighbors(X, 6)[1].shape == (6, 5)
    assert nearest_neighbors(X, 6, X[:2])[1].shape == (2, 6)


def test_refusals():
    X = blobs(6, 2, 2)[0]
    for arguments, message in [
        ((X, 0), "n_neighbors"),
        ((X, 2.5), "n_neighbors"),
        ((X, 2, None, "hamming"), "metric"),
        ((X, 2, X[:, :1]), "queries has 1"),
        ((X, 2, X * np.nan), "queries contains NaN"),
        ((X[:1], 1), "1 sample"),
    ]:
        with pytest.raises(ValueError, match=message):
            nearest_neighbors(*arguments)
    with pytest.raises(MemoryError, match=r"GB.*Lower n_neighbors"):
        nearest_neighbors(np.zeros((1_000_000, 1)), 900_000, backend="numpy")


@pytest.mark.parametrize("d", [7, 9])  # the tree, and the blocks
def test_same_bits_on_one_thread(monkeypatch, d):
    X = np.random.default_rng(0).integers(2, size=(3000, d)).astype(float)
    expected = nearest_neighbors(X, 30, backend="numba")[1]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert np.array_equal(nearest_neighbors(X, 30, backend="numba")[1], expected)


@pytest.mark.parametrize("d", [2, 20])
def test_device_input_stays_on_the_device(cuda, d):
    X = blobs(200, d, 3)[0]
    distances, indices = map(to_host, nearest_neighbors(to_device(X), 4))
    expected = nearest_neighbors(X, 4, backend="numpy")
    assert_close(distances, expected[0])
    assert np.array_equal(indices, expected[1])
