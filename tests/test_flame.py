"""FLAME's equations against a plain float64 version, on every back end."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.neighbors import kneighbors_graph

from gpuclust import FLAME
from gpuclust.algorithms.flame import memberships
from gpuclust.backends.steps import memberships as solver
from gpuclust.datasets import make_noisy
from gpuclust.host import memory
from tests.helpers import assert_close, blobs


def published_flame(X, count=10, threshold=-2.0, metric="euclidean", weights="rank"):
    """Return densities, supporting objects, outliers and directly solved memberships. Allows no ties."""
    n, table = len(X), cdist(X, X, "cityblock" if metric == "manhattan" else metric)
    np.fill_diagonal(table, np.inf)
    neighbors = np.argsort(table, axis=1)[:, :count]
    distances = np.take_along_axis(table, neighbors, axis=1)
    density = 1 / distances.mean(axis=1)
    supports = np.flatnonzero(density > density[neighbors].max(axis=1))
    sparse = density < density.mean() + threshold * density.std()
    outliers = np.flatnonzero((density < density[neighbors].min(axis=1)) & sparse)
    shares = 1 / distances if weights == "distance" else np.tile(np.arange(count, 0, -1.0), (n, 1))
    steps = np.zeros((n, n))
    np.put_along_axis(steps, neighbors, shares / shares.sum(axis=1, keepdims=True), axis=1)
    steps[supports] = steps[outliers] = 0
    fixed = np.zeros((n, len(supports) + 1))
    fixed[supports, np.arange(len(supports))] = fixed[outliers, -1] = 1
    return density, supports, outliers, np.linalg.solve(np.eye(n) - steps, fixed)


def assert_solves(X, n_clusters=None, count=10, threshold=-1.0, tol=1e-3, backend="auto", **options):
    model = FLAME(
        n_clusters, n_neighbors=count, outlier_threshold=threshold, tol=tol, backend=backend, **options
    )
    model.fit(X)
    density, supports, outliers, exact = published_flame(X, model.n_neighbors_, threshold, **options)
    assert_close(model.density_, density, rtol=1e-8)
    assert np.array_equal(model.support_indices_, supports)
    assert np.array_equal(model.outlier_indices_, outliers)
    column = np.append(model.labels_[supports], model.n_clusters_)
    if n_clusters is None:
        assert np.array_equal(column, np.arange(len(column)))
    assert isinstance(model.memberships_, csr_array)
    found = model.memberships_.toarray()
    assert_close(found, exact @ np.eye(model.n_clusters_ + 1)[column], rtol=0, atol=tol)
    assert_close(found.sum(axis=1), 1, rtol=1e-12)
    assert 0 < model.memberships_.data.min() <= model.memberships_.data.max() <= 1
    assert np.array_equal(model.labels_ % (model.n_clusters_ + 1), found.argmax(axis=1))
    return model


@pytest.mark.parametrize("n_clusters", [None, 3, "auto"])
@pytest.mark.parametrize("d", [2, 7])
def test_memberships_are_within_tol(backend, size, d, n_clusters):
    model = assert_solves(blobs(size(450, 1200), d, 4, spread=3)[0], n_clusters)
    assert len(model.outlier_indices_) > 0


@pytest.mark.parametrize("n_clusters", [3, "auto"])
def test_memberships_are_within_tol_around_automatic_outliers(backend, size, n_clusters):
    X = make_noisy(size(500, 1200), n_clusters=3, noise=0.03, random_state=0)[0]
    X[:6] += 200 * np.arange(1, 7)[:, None]
    model = FLAME(n_clusters).fit(X)
    fixed = np.append(model.support_indices_, model.outlier_indices_)
    assert len(model.outlier_indices_) > 5
    assert set(model.support_indices_) == set(published_flame(X, model.n_neighbors_)[1]) - set(
        model.outlier_indices_
    )
    steps = kneighbors_graph(X, model.n_neighbors_, mode="distance")
    steps.data = np.tile(np.arange(model.n_neighbors_, 0, -1.0), len(X))
    steps = steps.toarray() / steps.sum(axis=1).A
    steps[fixed] = 0
    ends = np.zeros(model.memberships_.shape)
    ends[fixed, model.labels_[fixed]] = 1
    assert_close(
        model.memberships_.toarray(), np.linalg.solve(np.eye(len(X)) - steps, ends), rtol=0, atol=1e-3
    )


def test_a_hundred_neighbours(backend, size):
    X = np.random.default_rng(1).random((size(500, 2000), 2)) * [4, 1]
    assert assert_solves(X, count=100, threshold=-9.0).n_clusters_ > 1


@pytest.mark.parametrize("metric", ["cosine", "correlation", "manhattan"])
def test_metrics(backend, metric):
    assert_solves(blobs(200, 5, 3, spread=4)[0], metric=metric)


def test_distance_weights(backend):
    assert_solves(blobs(200, 3, 3, spread=3)[0], weights="distance")


@pytest.mark.parametrize("tol", [0.1, 1e-9])
def test_other_tolerances(backend, tol):
    assert_solves(blobs(150, 3, 3, spread=4)[0], tol=tol)


def test_pairs_that_hardly_let_a_walk_out(backend):
    X = blobs(100, 2, 2, spread=4)[0]
    X = np.vstack([X, X[:20] + np.random.default_rng(0).normal(scale=1e-6, size=(20, 2))])
    assert_solves(X, weights="distance")


def test_a_long_chain_between_two_peaks(backend, size):
    steps = 2 + np.sin(np.linspace(0.01, 3.1, size(700, 1500)))
    model = assert_solves(np.cumsum(steps)[:, None], count=4, threshold=-9.0)
    assert model.n_clusters_ == 2


@pytest.mark.parametrize("krylov_steps", [2000, 8])
def test_krylov_solver_and_its_fallback(monkeypatch, krylov_steps):
    monkeypatch.setattr(solver, "_FACTOR_WORK", 0)
    monkeypatch.setattr(solver, "_KRYLOV_STEPS", krylov_steps)
    assert_solves(blobs(900, 2, 4, spread=3)[0], backend="numpy")


def test_dropped_entries_that_add_up_are_recovered(monkeypatch):
    solve = memberships._all_corrections
    monkeypatch.setattr(memberships, "_all_corrections", lambda s, e, floor, t: solve(s, e, 100 * floor, t))
    assert_solves(blobs(900, 6, 1)[0], backend="numpy")


def test_memberships_stay_sparse():
    model = FLAME(None).fit(blobs(20_000, 2, 15)[0])
    assert model.n_clusters_ > 800
    assert model.memberships_.nnz < 60 * 20_000


def test_a_result_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 1e6}))
    X = blobs(3000, 8, 1)[0]
    with pytest.raises(MemoryError, match=r"memberships .* GB.*n_clusters"):
        FLAME(None).fit(X)
    assert FLAME(2).fit(X).n_clusters_ == 2


def test_same_bits_on_every_run(backend, size, monkeypatch):
    X = blobs(size(400, 4000), 2, 4)[0].round(1)
    first = FLAME(None).fit(X).memberships_
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (FLAME(None).fit(X).memberships_ != first).nnz == 0


@pytest.mark.large
def test_a_million_rows(backend, emulated):
    if emulated:
        pytest.skip("Too large for the emulator.")
    X, y = blobs(1_000_000, 2, 3, spread=0.3)
    model = FLAME(outlier_threshold=None).fit(X)
    assert len(model.support_indices_) > 40_000
    assert len(set(zip(model.labels_, y, strict=True))) == model.n_clusters_ == 3
