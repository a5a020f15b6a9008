"""DBCV against a plain float64 version of its definition."""

import tracemalloc

import numpy as np
import pytest
from sklearn.cluster import AgglomerativeClustering
from sklearn.datasets import make_moons

from gpuclust import BestK, KMeans, metrics
from tests.helpers import assert_close, blobs
from tests.index_references import dbcv


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [2, 7, 500])
def test_it_follows_its_definition_in_any_unit(backend, size, d, dtype):
    X, y = blobs(size(90, 600), d, 3, spread=0.8 * d**0.3, dtype=dtype)
    expected = dbcv(X.astype(float), y)
    for unit in size([2.0**-90], [2.0**-90, 1, 2.0**90]):
        assert_close(metrics.dbcv_score(X * unit, y), expected, 1e-4 if dtype == "float32" else 1e-9)


def test_tiny_clusters_copies_and_ties(backend):
    X, y = blobs(90, 2, 3, spread=2)
    X = np.vstack([X.round(), np.full((9, 2), 40), [[50, 0], [51, 0], [60, 0], [61, 0], [63, 0], [70, 0]]])
    y = np.append(y, [3] * 9 + [4, 4, 5, 5, 5, 6])
    assert_close(metrics.dbcv_score(X, y), dbcv(X, y))
    assert metrics.dbcv_score(X, y) == metrics.dbcv_score(X, np.where(y == 6, -1, y))
    assert metrics.dbcv_score([[0], [0], [5], [5], [9]], list("aabbn"), ignore_label="n") == 0.8
    assert metrics.dbcv_score(np.zeros((6, 2)), [0, 1] * 3) == 0
    assert metrics.dbcv_score([[0], [1], [10]], [1, 1, 3]) == 0


@pytest.mark.parametrize("labels", [[0] * 4, [0, 0, 0, -1], [-1] * 4])
def test_one_cluster_is_refused(labels):
    with pytest.raises(ValueError, match="at least two clusters"):
        metrics.dbcv_score(np.eye(4), labels)


def test_it_prefers_moons_to_their_convex_halves():
    for seed in range(10):
        X, y = make_moons(500, noise=0.05, random_state=seed)
        assert metrics.dbcv_score(X, y) > 0 > metrics.dbcv_score(X, KMeans(2, random_state=0).fit_predict(X))


def test_a_search_by_it_counts_two_moons():
    X = make_moons(400, noise=0.04, random_state=0)[0]
    search = BestK(AgglomerativeClustering(linkage="single"), k_range=range(2, 6), index="dbcv").fit(X)
    assert search.best_k_ == 2
    assert_close(search.scores_["dbcv"][0], metrics.dbcv_score(X, search.labels_))


def test_memory_is_linear_in_the_rows():
    X, y = blobs(12_000, 3, 2, dtype="float32")
    metrics.dbcv_score(X[:50], y[:50], backend="numba")
    tracemalloc.start()
    score = metrics.dbcv_score(X, y, backend="numba")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score > 0
    assert peak < 400 * len(X)
