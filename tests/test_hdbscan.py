"""DBCV against the hdbscan package."""

import pytest
from hdbscan.validity import validity_index
from sklearn.datasets import load_wine

from gpuclust import metrics
from tests.helpers import assert_close, blobs


@pytest.mark.parametrize("d", [1, 2, 5, 19])
def test_it_equals_the_hdbscan_package(backend, size, d):
    X, y = blobs(size(150, 700), d, 4, spread=0.5 * d**0.5)
    y[::9] = -1
    assert_close(metrics.dbcv_score(X, y), validity_index(X, y), 1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock", "cosine"])
def test_it_equals_the_hdbscan_package_on_real_rows(backend, metric):
    X, y = load_wine(return_X_y=True)
    X = X / X.std(axis=0)
    assert_close(metrics.dbcv_score(X, y, metric=metric), validity_index(X, y, metric=metric), 1e-7)
