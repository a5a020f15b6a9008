"""pairwise_distances against SciPy."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpuclust import metrics
from tests.helpers import assert_close, blobs


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "cosine", "correlation"])
@pytest.mark.parametrize(("n", "m", "d"), [(1, 1, 3), (67, 35, 3), (5, 131, 33), (70, 3, 130)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matches_scipy(backend, metric, n, m, d, dtype):
    X, Y = np.split(blobs(n + m, d, 3, spread=5, dtype=dtype)[0], [n])
    found = metrics.pairwise_distances(X, Y, metric)
    assert found.dtype == dtype
    expected = cdist(X.astype(float), Y.astype(float), metric.replace("manhattan", "cityblock"))
    assert_close(found, expected, *((1e-5, 1e-7) if dtype == np.float32 else (1e-12, 1e-15)))


@pytest.mark.parametrize("d", [2, 40])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_distances_beside_large_ones_are_exact(backend, d, dtype):
    X = np.random.default_rng(0).standard_normal((60, d))
    X[:20] *= 1e-3
    X[40:] += 1e6
    X = X.astype(dtype)
    found = metrics.pairwise_distances(X)
    assert_close(found, cdist(X.astype(float), X.astype(float)), 1e-6 if dtype == np.float32 else 1e-13)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_any_units(backend, unit):
    X = (blobs(20, 3, 2)[0] * unit).astype(np.float32)
    assert_close(metrics.pairwise_distances(X), cdist(X.astype(float), X.astype(float)), 1e-6)


def test_mixed_dtypes_use_the_wider_and_widths_must_match(backend):
    assert metrics.pairwise_distances(np.ones((2, 2), np.uint8), np.zeros((1, 2))).dtype == np.float64
    with pytest.raises(ValueError, match="X has 2 features, but Y has 3"):
        metrics.pairwise_distances(np.ones((2, 2)), np.ones((2, 3)))


def test_squares_near_the_ends_of_float64(backend):
    X = blobs(20, 3, 2)[0]
    for unit in (1e-150, 1e150):
        assert_close(metrics.pairwise_distances(X * unit, metric="sqeuclidean"), cdist(X, X) ** 2 * unit**2)
    with pytest.raises(ValueError, match="do not fit in float64"):
        metrics.pairwise_distances(X * 1e200, metric="sqeuclidean")
