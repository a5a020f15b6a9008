"""FuzzyCMeans against published figures and the plain formulas, on every back end."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from gpuclust import FuzzyCMeans, KMeans
from tests.helpers import assert_close, assert_passes_estimator_checks, blobs


def plain_memberships(X, centers, m):
    distances = cdist(X, centers)
    return 1 / ((distances[:, :, None] / distances[:, None, :]) ** (2 / (m - 1))).sum(axis=2)


@pytest.mark.parametrize(
    ("columns", "objective", "coefficient", "wrong", "first_feature"),
    [
        ([0, 2], 41.02917, 0.810489, 18, [5.0050, 5.8970, 6.8125]),
        ([0, 1, 2, 3], 60.50571, 0.783397, 16, [5.0040, 5.8889, 6.7750]),
    ],
)
def test_iris(backend, columns, objective, coefficient, wrong, first_feature):
    X, y = load_iris(return_X_y=True)
    model = FuzzyCMeans(3, tol=1e-7, random_state=0).fit(X[:, columns])
    assert model.m_ == 2
    assert_close(model.objective_, objective, atol=1e-5)
    assert_close(np.square(model.memberships_).sum() / len(X), coefficient, atol=2e-6)
    assert np.count_nonzero(model.labels_ != y) == wrong
    assert_close(model.cluster_centers_[:, 0], first_feature, atol=1e-4)


@pytest.mark.parametrize("m", [1.4, 2, 3.5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_iteration_follows_the_formulas(backend, m, dtype):
    X, _ = blobs(203, 3, 4, dtype=dtype)
    weights = np.random.default_rng(0).random(len(X))
    centers = KMeans(4, random_state=0, backend="numpy").fit(X).cluster_centers_[::-1] + 0.5
    model = FuzzyCMeans(4, m=m, init=centers, tol=0, max_iter=5).fit(X, sample_weight=weights)
    rtol = 1e-4 if dtype == np.float32 else 1e-9
    assert model.n_iter_ == len(model.objective_history_) == len(model.center_history_) - 1 == 5
    for found, objective in zip(model.center_history_[1:], model.objective_history_, strict=True):
        pull = plain_memberships(X, centers, m) ** m * weights[:, None]
        centers = pull.T @ X / pull.sum(axis=0)[:, None]
        assert_close(found, centers, atol=rtol)
        u = plain_memberships(X, centers, m)
        assert_close(objective, weights @ (u**m * cdist(X, centers) ** 2).sum(axis=1), rtol)
    assert_close(model.memberships_, u, atol=rtol)
    assert_close(model.score(X, sample_weight=weights), -model.objective_)
    assert np.array_equal(model.labels_, u.argmax(axis=1))


def test_defaults_find_the_digits(backend, size):
    X, y = load_digits(return_X_y=True)
    model = FuzzyCMeans(10, random_state=0, max_samples=size(500, None), max_iter=size(20, 300)).fit(X)
    assert model.m_ < 2
    assert adjusted_rand_score(y, model.labels_) >= 0.6


@pytest.mark.parametrize("init", ["k-means", "k-means++", "random"])
@pytest.mark.parametrize(("n", "d", "k", "spread"), [(500, 8, 25, 2), (50, 2000, 3, 30)])
def test_auto_keeps_centres_apart(init, n, d, k, spread):
    X, _ = blobs(n, d, k, spread)
    model = FuzzyCMeans(k, init=init, random_state=0).fit(X)
    assert pdist(model.cluster_centers_).min() > 0.1 * spread * np.sqrt(d)
    assert len(set(model.labels_)) == k


def test_a_given_m_is_obeyed_with_a_warning_that_suggests_a_working_one():
    X, _ = load_digits(return_X_y=True)
    with pytest.warns(ConvergenceWarning, match=r"collapsed.*m=1\.\d+") as caught:
        assert FuzzyCMeans(10, m=2, random_state=0).fit(X[:600]).m_ == 2
    suggested = float(str(caught[0].message).rsplit("m=", 1)[1].rstrip("."))
    assert len(set(FuzzyCMeans(10, m=suggested, random_state=0).fit_predict(X[:600]))) == 10


def test_restarts_keep_the_lowest_objective(backend):
    X, _ = blobs(120, 2, 6, spread=0.4)
    one, many = (FuzzyCMeans(6, m=1.5, init="random", n_init=n, random_state=1).fit(X) for n in (1, 12))
    assert many.objective_ < 0.9 * one.objective_


def test_memberships_need_not_be_kept(backend):
    X, _ = blobs(100, 2, 3)
    lean = FuzzyCMeans(keep_memberships=False, random_state=0).fit(X)
    assert lean.memberships_ is None
    assert np.array_equal(lean.predict_proba(X), FuzzyCMeans(random_state=0).fit(X).memberships_)
    with pytest.raises(ValueError, match="keep_memberships"):
        lean.members()


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
def test_row_metrics_ignore_each_rows_scale(backend, metric):
    X, y = blobs(150, 6, 3)
    model = FuzzyCMeans(metric=metric, random_state=0).fit(X)
    assert adjusted_rand_score(y, model.labels_) == 1
    assert_close(model.predict_proba(X * np.arange(1, 151)[:, None]), model.memberships_, 1e-9)
    if metric == "cosine":
        assert_close(np.linalg.norm(model.cluster_centers_, axis=1), 1)


def test_check_estimator(backend):
    assert_passes_estimator_checks(
        FuzzyCMeans(init="k-means++" if backend == "cuda" else "k-means", max_iter=20)
    )


def test_auto_keeps_a_small_clusters_centre_from_a_large_one():
    y = np.repeat(range(3), [10_000, 10_000, 100])
    X = np.array([[0, 0, 0, 0], [4, 0, 0, 0], [0, 12, 0, 0]])[y] + np.random.default_rng(0).normal(
        size=(len(y), 4)
    )
    assert [
        np.bincount(FuzzyCMeans(m=m, random_state=0).fit_predict(X)).min() > 1000 for m in ("auto", 2)
    ] == [False, True]
