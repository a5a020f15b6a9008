"""The indices of fuzzy clusterings."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris

from gpuclust import FuzzyCMeans, metrics
from tests.helpers import assert_close, blobs
from tests.index_references import fuzzy_indices


def fuzzy_clustering(n, d, k, dtype=np.float64):
    X, labels = blobs(n, d, k, spread=3)
    centers = np.array([X[labels == label].mean(axis=0) for label in range(k)])
    U = 1 / cdist(X, centers) ** 3
    U[::5, 0] = 0
    return X.astype(dtype), (U / U.sum(axis=1, keepdims=True)).astype(dtype), centers


def all_fuzzy_indices(X, U, centers, m):
    alone = ("partition_coefficient", "modified_partition_coefficient", "partition_entropy")
    return {
        **{name: getattr(metrics, name)(U) for name in alone},
        "xie_beni_score": metrics.xie_beni_score(X, U, centers, m),
        "fukuyama_sugeno_score": metrics.fukuyama_sugeno_score(X, U, centers, m),
        "fuzzy_silhouette_score": metrics.fuzzy_silhouette_score(X, U),
    }


@pytest.mark.parametrize("dtype, rtol", [(np.float32, 1e-5), (np.float64, 1e-10)])
@pytest.mark.parametrize("d, k, m", [(2, 2, 2), (3, 5, 1.3), (21, 35, 2.5)])
def test_every_index_equals_its_formula(backend, size, dtype, rtol, d, k, m):
    X, U, centers = fuzzy_clustering(size(150, 700), d, k, dtype)
    assert all_fuzzy_indices(X, U, centers, m) == pytest.approx(fuzzy_indices(X, U, centers, m), rel=rtol)


@pytest.mark.parametrize("hold", [csr_array, np.asfortranarray, np.ndarray.tolist])
def test_memberships_in_any_container(backend, hold):
    X, U, centers = fuzzy_clustering(60, 2, 3)
    assert all_fuzzy_indices(X, hold(U), centers, 2) == pytest.approx(fuzzy_indices(X, U, centers, 2))


@pytest.mark.parametrize("unit, offset", [(1e-30, 0), (1e30, 0), (1, 1e5)])
def test_other_units_and_offsets(backend, unit, offset):
    X, U, centers = fuzzy_clustering(60, 2, 3)
    X, centers = (X * unit + offset).astype(np.float32), centers * unit + offset
    expected = pytest.approx(fuzzy_indices(X, U, centers, 2), rel=1e-5, abs=0)
    assert all_fuzzy_indices(X, U, centers, 2) == expected


def test_partition_coefficient_of_iris():
    model = FuzzyCMeans(3, m=2, tol=1e-9, random_state=0).fit(load_iris().data)
    assert_close(metrics.partition_coefficient(model.memberships_), 0.783397, 1e-6)


def test_crisp_and_even_memberships_give_the_limits(backend):
    crisp, even = np.eye(4, dtype=bool)[[0, 1, 2, 3, 3]], np.full((5, 512), 1 / 512, np.float32)
    assert (metrics.partition_coefficient(crisp), metrics.partition_entropy(crisp)) == (1, 0)
    assert_close(metrics.modified_partition_coefficient(even), 0, atol=1e-12)
    assert_close(metrics.partition_entropy(even), np.log(512))


def test_coincident_centres_are_the_worst(backend):
    X, U, centers = fuzzy_clustering(30, 2, 3)
    assert metrics.xie_beni_score(X, U, centers[[0, 1, 1]]) == np.inf


def test_faults_are_named(backend):
    X, U, centers = fuzzy_clustering(30, 2, 3)
    missing, negative = U.copy(), U.copy()
    missing[4, 1], negative[7] = np.nan, (1.5, -0.5, 0)
    for arguments, message in [
        ((X, U.T, centers), r"u\.T"),
        ((X, missing, centers), "memberships contains NaN, first at row 4, column 1"),
        ((X, negative, centers), "row 7 has a negative"),
        ((X, U[:, :1], centers[:1]), "at least 2 clusters"),
        ((X, U, centers[:2]), "2 centers"),
        ((X, U, centers.T), "features"),
        ((X, U, centers * np.inf), "centers contains infinity"),
        ((X, U, centers, 0.5), "m must"),
    ]:
        with pytest.raises(ValueError, match=message):
            metrics.xie_beni_score(*arguments)
    with pytest.raises(ValueError, match=r"row 0 sums to .* u\.T"):
        metrics.partition_coefficient(U.T)
