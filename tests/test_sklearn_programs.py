"""What programs that were written for scikit-learn's KMeans pass."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning

from gpuclust import BestK, FuzzyCMeans, KMeans
from tests.helpers import assert_close, assert_passes_estimator_checks, blobs

X, TRUTH = blobs(200, 4, 4)


def some_rows(rows, n_clusters, random_state):
    return sparse.csr_array(rows)[random_state.choice(rows.shape[0], n_clusters, replace=False)].toarray()


def test_algorithm_and_copy_x_are_checked_and_change_nothing():
    rows, plain = X.copy(), KMeans(4, random_state=0).fit(X)
    other = KMeans(4, random_state=0, algorithm="elkan", copy_x=False).fit(rows)
    assert np.array_equal(plain.cluster_centers_, other.cluster_centers_) and np.array_equal(rows, X)
    for name, value in (("algorithm", "full"), ("copy_x", "no"), ("nan_policy", "propagate")):
        with pytest.raises(ValueError, match=name):
            KMeans(**{name: value}).fit(X)


@pytest.mark.parametrize("holder", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("n_init", [1, "auto"])
def test_a_callable_init_gives_scikit_learns_result(holder, n_init):
    rows, options = holder(X * 1e40), {"init": some_rows, "n_init": n_init, "random_state": 3}
    found, expected = KMeans(4, **options).fit(rows), cluster.KMeans(4, **options).fit(rows)
    # Of starts that end equally well, either may be kept.
    assert_close(found.cluster_centers_[found.labels_], expected.cluster_centers_[expected.labels_])
    assert n_init != 1 or np.array_equal(found.labels_, expected.labels_)


def test_a_callable_init_serves_fuzzy_fits_searches_and_batches():
    assert len(set(FuzzyCMeans(4, init=some_rows, n_init=9, random_state=0).fit_predict(X))) == 4
    assert len(set(KMeans(4, init=some_rows, random_state=0).partial_fit(X).labels_)) == 4
    search = BestK(KMeans(init=some_rows), k_range=range(2, 7), max_samples=150, random_state=0)
    assert search.fit(X * 1e40).best_k_ == 4


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (X[:2], "number of clusters"),
        (X[:4, :2], "features"),
        (X[:4] * np.nan, "NaN"),
        (X[:4] * 1e200, "too far"),
    ],
)
def test_what_a_callable_returns_is_checked(returned, words):
    with pytest.raises(ValueError, match=words):
        KMeans(4, init=lambda *_, random_state: returned).fit(X)


def test_scikit_learns_warnings():
    with pytest.warns(RuntimeWarning, match="performing only one init"):
        KMeans(4, init=X[:4], n_init=5).fit(X)
    with pytest.warns(RuntimeWarning, match="single cluster"):
        KMeans(1, algorithm="elkan").fit(X)
    with pytest.warns(ConvergenceWarning, match="Possibly due to duplicate points in X"):
        assert set(KMeans(4, random_state=42).fit_predict([[0, 0], [0, 1], [1, 0], [1, 0]])) == {0, 1, 2}


def test_estimator_checks_with_missing_cells_allowed():
    assert_passes_estimator_checks(KMeans(3, nan_policy="omit", n_init=1, max_iter=20))
