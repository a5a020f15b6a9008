"""CuPy's sparse matrices, and sparse rows that do not fit on the GPU."""

import sys
from importlib import import_module

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.base import clone

import gpuclust
from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, metrics
from gpuclust.backends.cuda import irregular
from tests.emulator import emulation, sparse, to_host
from tests.helpers import assert_close, topics


def test_results_of_cupys_matrices_are_on_the_device(cuda, monkeypatch):
    if cuda:
        monkeypatch.setitem(sys.modules, "cupyx.scipy.sparse", sparse)
    host, truth = topics(60, 50, 2, words=30)
    rows = import_module("cupyx.scipy.sparse").csr_matrix(csr_matrix(host))
    options = {"metric": "cosine", "random_state": 0}
    calls = [
        lambda X: KMeans(2, **options).fit_transform(X),
        lambda X: FuzzyCMeans(2, **options).partial_fit(X).predict_proba(X),
        lambda X: BestK(KMeans(**options), k_range=[2]).fit(X).labels_,
        lambda X: FLAME(2, metric="cosine").fit(X).predict(X),
        lambda X: metrics.nearest_neighbors(X, 2)[0],
        lambda X: metrics.silhouette_samples(X, truth),
    ]
    for call in calls:
        with gpuclust.use_backend("numpy"):
            expected = call(host)
        assert_close(to_host(call(rows)), expected, 1e-3, 1e-4)


def test_blocks_that_pass_through_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(irregular, "_BLOCK_ROWS", 64)
    rows = topics(1_024, 40, 3, words=30)[0]
    for estimator in (KMeans(3), FuzzyCMeans(3, m=1.1)):
        estimator.set_params(init=rows[:3], max_iter=2, backend="cuda")
        with emulation() as large:
            resident = clone(estimator).fit(rows)
        with emulation(memory=large.peak // 4):
            streamed = clone(estimator).fit(rows)
        assert np.array_equal(streamed.cluster_centers_, resident.cluster_centers_)
        assert_close(
            streamed.cluster_centers_, estimator.set_params(backend="numpy").fit(rows).cluster_centers_, 1e-4
        )
