"""KMeans against scikit-learn and plain formulas, on every back end."""

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, ward
from scipy.spatial.distance import cdist
from scipy.stats import zscore
from sklearn import cluster
from sklearn.datasets import load_iris, make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from gpuclust import KMeans, metrics
from gpuclust.backends.steps.runs import starts_per_batch
from tests.families import assert_usually, gaussians, separate_centers
from tests.helpers import assert_close, assert_passes_estimator_checks, blobs


@pytest.mark.parametrize("k", [1, 7, 300])
@pytest.mark.parametrize("d", [1, 3, 33, 130])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lloyd_matches_scikit_learn(backend, size, d, k, dtype):
    X, _ = blobs(size(331, 1531), d, 5, spread=4, dtype=dtype)
    options = {"init": X[:k].copy(), "max_iter": size(3, 30), "n_init": 1}
    # The reference works in float64, as its float32 distances are not exact.
    expected = cluster.KMeans(k, **options).fit(X.astype(np.float64))
    model = KMeans(k, **options).fit(X)
    assert model.backend_ == backend
    assert model.cluster_centers_.dtype == dtype
    assert np.array_equal(model.labels_, expected.labels_)
    assert model.n_iter_ == expected.n_iter_
    assert_close(model.inertia_, expected.inertia_, 1e-4 if dtype == np.float32 else 1e-9)
    assert_close(model.cluster_centers_, expected.cluster_centers_, atol=1e-5)


@pytest.mark.parametrize("tol", [0, 1e-4, 1e-2])
def test_tol_and_weights_mean_what_they_do_in_scikit_learn(backend, tol):
    X, _ = blobs(600, 2, 3, spread=5)
    weights = np.random.default_rng(0).uniform(0.9, 1.1, len(X)) * 1e6
    model, expected = (
        kind(6, init=X[:6], n_init=1, tol=tol).fit(X, sample_weight=weights)
        for kind in (KMeans, cluster.KMeans)
    )
    assert model.n_iter_ == expected.n_iter_
    assert_close(model.cluster_centers_, expected.cluster_centers_)
    assert_close(model.score(X, sample_weight=weights), expected.score(X, sample_weight=weights))
    assert_close(model.transform(X), expected.transform(X), 1e-6)


@pytest.mark.parametrize(("columns", "wrong"), [([0, 2], 18), ([0, 1, 2, 3], 16)])
def test_iris(backend, columns, wrong):
    X, y = load_iris(return_X_y=True)
    assert np.count_nonzero(KMeans(3, random_state=0).fit_predict(X[:, columns]) != y) == wrong


@pytest.mark.parametrize("init", ["k-means++", "random", "ward"])
def test_refinement_finds_every_cluster_of_a_grid(backend, size, init):
    side = size(4, 8)
    truth = np.indices((side, side)).reshape(2, -1).T * 10.0
    X = np.repeat(truth, 20, axis=0) + np.random.default_rng(0).standard_normal((20 * side**2, 2))
    model = KMeans(side**2, init=init, random_state=1).fit(X)
    assert cdist(truth, model.cluster_centers_).min(axis=1).max() < 1.5
    assert np.all(np.diff(model.cluster_centers_[:, 0]) >= 0)
    assert np.array_equal(model.labels_, model.predict(X))


@pytest.mark.parametrize("init", ["k-means++", "random", "ward"])
def test_refinement_finds_a_grid_from_most_seeds(init):
    truth = np.indices((8, 8)).reshape(2, -1).T * 10.0

    def claim(seed):
        model = KMeans(64, init=init, random_state=seed).fit(
            gaussians(np.random.default_rng(seed), 20, truth)
        )
        return cdist(truth, model.cluster_centers_).min(axis=1).max() < 1.5

    assert_usually(claim)


@pytest.mark.parametrize("name", [pytest.param("numpy", marks=pytest.mark.large), "numba"])
def test_the_sample_of_large_data_keeps_rare_clusters(name):
    def claim(seed):
        rng = np.random.default_rng(seed)
        centers = [*separate_centers(rng, 4, 2, gap=4), [2000, 2000], [-3000, -3000]]
        X = gaussians(rng, [50_000] * 4 + [3, 2], centers, 0.2).astype(np.float32)
        return sorted(np.bincount(KMeans(6, random_state=seed, backend=name).fit_predict(X)))[:2] == [2, 3]

    assert_usually(claim)


def test_refinement_finds_small_clusters_beside_large_ones():
    def claim(seed):
        X, y = make_blobs([2000, 2000, 100, 100, 30, 30], 30, random_state=seed)
        return adjusted_rand_score(y, KMeans(6, random_state=seed).fit_predict(X)) == 1

    assert_usually(claim)


def test_iris_from_most_seeds():
    X, y = load_iris(return_X_y=True)
    assert_usually(lambda seed: np.count_nonzero(KMeans(3, random_state=seed).fit_predict(X) != y) == 16)


def test_ward_starts_from_the_means_of_wards_clusters(backend):
    X, _ = blobs(200, 3, 4, spread=4)
    labels = fcluster(ward(X), 5, "maxclust")
    means = np.array([X[labels == label].mean(axis=0) for label in range(1, 6)])
    start = KMeans(5, init="ward", refine=False).fit(X).center_history_[0]
    assert_close(np.sort(start, axis=0), np.sort(means, axis=0))


def test_each_objective_picks_its_own_best_start(backend):
    X, _ = blobs(150, 2, 9, spread=2)
    names = ("sse", "variance", "weighted_inertia")
    options = {"init": "random", "n_init": 12, "refine": False, "random_state": 0, "tol": 0}
    models = [KMeans(6, objective=name, **options).fit(X) for name in names]
    for name, model in zip(names, models, strict=True):
        values = [getattr(metrics, name)(X, other.labels_) for other in models]
        assert_close(model.objective_, min(values), 1e-9)


def test_batching_changes_no_result(backend, monkeypatch):
    X, _ = blobs(200, 2, 9, spread=2)
    model = KMeans(7, n_init=5, refine=False, random_state=3)
    together = model.fit(X).cluster_centers_
    monkeypatch.setitem(starts_per_batch.versions, backend, lambda data, k: 2)
    assert np.array_equal(model.fit(X).cluster_centers_, together)


def test_cosine_clusters_directions(backend):
    X, y = blobs(240, 9, 4)
    X *= np.random.default_rng(0).lognormal(0, 3, (len(X), 1))
    model = KMeans(4, metric="cosine", random_state=0).fit(X)
    assert adjusted_rand_score(y, model.labels_) == 1
    sums = np.array([normalize(X)[model.labels_ == j].sum(axis=0) for j in range(4)])
    assert_close(model.cluster_centers_, normalize(sums))
    assert np.array_equal(model.predict(3 * X), cdist(X, model.cluster_centers_, "cosine").argmin(axis=1))


def test_correlation_clusters_standardised_rows(backend):
    X, _ = blobs(240, 7, 4, spread=4)
    Z = zscore(X, axis=1, ddof=1)
    model = KMeans(4, metric="correlation", init=X[:4]).fit(5 * X + np.arange(len(X))[:, None])
    expected = cluster.KMeans(4, init=Z[:4], n_init=1).fit(Z)
    assert np.array_equal(model.labels_, expected.labels_)
    assert_close(model.inertia_, expected.inertia_)


def test_max_samples_trains_on_a_sample_and_labels_all_rows(backend):
    X, y = blobs(900, 3, 3, spread=0.5)
    model = KMeans(3, max_samples=60, random_state=0).fit(X)
    assert adjusted_rand_score(y, model.labels_) == 1
    assert_close(model.inertia_, -model.score(X))
    assert model.inertia_ > KMeans(3, random_state=0).fit(X).inertia_


def test_pipeline_and_grid_search():
    X, y = blobs(150, 2, 3, spread=0.3)
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 3, 5]}, scoring="adjusted_rand_score", cv=2)
    assert search.fit(X, y).best_params_ == {"kmeans__n_clusters": 3}


def test_verbose_shows_a_bar(capsys):
    KMeans(2, verbose=True).fit(blobs(50, 2, 2)[0])
    assert "k-means" in capsys.readouterr().err


def test_check_estimator(backend):
    assert_passes_estimator_checks(KMeans(3, n_init=1, refine=backend != "cuda", max_iter=20))
