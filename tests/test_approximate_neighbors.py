"""The approximate neighbour search: its recall, and what stays exact."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

from gpuclust import FLAME, metrics
from gpuclust.algorithms.neighbors import search
from gpuclust.backends.steps.cells import search_cells
from gpuclust.inputs.opening import open_data
from tests.emulator import emulation, to_device, to_host
from tests.helpers import assert_close, blobs

DIGITS = load_digits().data.astype(np.float32)


def recall(X, count, queries=None, metric="euclidean"):
    """Check what must be exact, and return the share of rows found that are as near as the true ones."""
    distances, indices = metrics.nearest_neighbors(X, count, queries, metric, search="approximate")
    table = cdist(X if queries is None else queries, X, "cityblock" if metric == "manhattan" else metric)
    if queries is None:
        np.fill_diagonal(table, np.inf)
    measured = np.take_along_axis(table, indices, axis=1)
    assert_close(distances, measured, 1e-4, 1e-6)
    assert (np.diff(distances) >= 0).all() and np.diff(np.sort(indices)).all()
    return (measured <= np.partition(table, count - 1)[:, [count - 1]] * (1 + 1e-5)).mean()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_the_step_searches_just_the_visited_cells(backend, metric, dtype):
    rng = np.random.default_rng(0)
    X, Q = rng.random((2, 300, 19)).astype(dtype)
    cells, visits = rng.choice(6, 300, p=[0.5, 0, 0.3, 0.01, 0.1, 0.09]), rng.random((300, 6)) < 0.55
    visits[:, 1] = True
    data = open_data(X, backend=backend, metric=metric)
    found = data.run(
        search_cells, cells, data.wrap_working_rows(Q), visits.argmax(axis=1), csr_array(visits), 9
    )
    table = np.where(visits[:, cells], cdist(Q, X, "cityblock" if metric == "manhattan" else metric), np.inf)
    assert_close(found[0], np.sort(table)[:, :9], 1e-5)
    filled = np.isfinite(found[0])
    assert 0.9 < filled.mean() < 1
    assert np.array_equal(found[1][filled], table.argsort()[:, :9][filled])


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_recall_on_real_rows(backend, size, metric):
    assert 0.95 <= recall(DIGITS[: size(700, None)], 5, metric=metric) < 1


@pytest.mark.parametrize("backend", ["numba"])
def test_recall_as_a_rate_over_shapes(backend, monkeypatch):
    monkeypatch.setenv("GPUCLUST_BACKEND", backend)
    monkeypatch.setattr(search, "_RANKED_VALUES", 5000)
    recalls = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = blobs(3000, rng.integers(3, 12), rng.integers(1, 40), spread=3, seed=seed)[0]
        X = X @ rng.normal(size=(X.shape[1], 24))
        recalls.append(recall(X[:2000], rng.choice([1, 10, 40]), X[2000:] if seed % 2 else None))
    assert np.count_nonzero(np.array(recalls) >= 0.95) >= 19
    assert np.median(recalls) < 1


def test_noise_copies_and_lone_rows():
    rng = np.random.default_rng(0)
    assert recall(rng.random((900, 100)), 10) >= 0.95
    assert recall(np.ones((900, 20)), 10) == 1
    assert recall(np.repeat(DIGITS[:30], 30, axis=0), 10) == 1
    assert recall(np.vstack([DIGITS, rng.normal(size=(4, 64)) * 1e3]), 30) >= 0.95


def test_the_same_bits_on_any_threads_and_in_any_gpu_memory(monkeypatch):
    expected = metrics.nearest_neighbors(DIGITS, 5, search="approximate", backend="numba")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert np.array_equal(
        metrics.nearest_neighbors(DIGITS, 5, search="approximate", backend="numba"), expected
    )
    found = []
    for seed, memory in enumerate([1 << 30, 1_200_000]):
        with emulation(seed=seed, memory=memory):
            tables = metrics.nearest_neighbors(to_device(DIGITS[:600, :32]), 3, search="approximate")
            found.append([to_host(table) for table in tables])
    assert np.array_equal(*found)


def test_flame_on_approximate_neighbours(monkeypatch):
    exact, approximate = FLAME(10).fit(DIGITS), FLAME(10, search="approximate").fit(DIGITS)
    assert (exact.search_, approximate.search_) == ("exact", "approximate")
    assert not np.array_equal(exact.density_, approximate.density_)
    y = load_digits().target
    assert adjusted_rand_score(y, approximate.labels_) > adjusted_rand_score(y, exact.labels_) - 0.1
    assert np.array_equal(approximate.predict(DIGITS), approximate.labels_)
    monkeypatch.setattr("gpuclust.metrics.neighbors.chosen_search", lambda *_: "approximate")
    assert np.array_equal(approximate.predict(DIGITS), approximate.labels_)
    with pytest.raises(ValueError, match=r"approximate.*precomputed"):
        FLAME(metric="precomputed", search="approximate").fit(cdist(DIGITS[:20], DIGITS[:20]))


def test_auto_goes_by_the_shape_alone():
    shapes = {
        (60_000, 784): "approximate",
        (10**6, 32): "approximate",
        (10**7, 8): "exact",
        (9000, 4096): "exact",
    }
    assert {(n, d): search.chosen_search("auto", n, n, d) for n, d in shapes} == shapes
    assert search.chosen_search("auto", 10**6, 100, 784) == "exact"
    with pytest.raises(ValueError, match="search"):
        metrics.nearest_neighbors(DIGITS, 3, search="fast")
