"""FuzzyCMeans against published figures and the plain formulas, on every back end."""

import warnings

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from gpuclust import FuzzyCMeans, KMeans
from tests.families import assert_usually, cycle, gaussians, separate_centers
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


def test_defaults_part_the_digits_on_every_back_end(backend, size):
    X, _ = load_digits(return_X_y=True)
    model = FuzzyCMeans(10, random_state=0, max_samples=size(500, None), max_iter=size(20, 300)).fit(X)
    assert model.m_ < 2 and pdist(model.cluster_centers_).min() > 5


def test_defaults_find_the_digits():
    X, y = load_digits(return_X_y=True)
    assert_usually(
        lambda seed: adjusted_rand_score(y, FuzzyCMeans(10, random_state=seed).fit_predict(X)) >= 0.6
    )


@pytest.mark.parametrize("init", ["k-means", "k-means++", "random"])
@pytest.mark.parametrize(("n", "d", "k", "spread"), [(500, 8, 25, 2), (50, 2000, 3, 30)])
def test_auto_keeps_centres_apart(init, n, d, k, spread):
    def claim(seed):
        model = FuzzyCMeans(k, init=init, random_state=seed).fit(blobs(n, d, k, spread, seed)[0])
        return (
            pdist(model.cluster_centers_).min() > 0.1 * spread * np.sqrt(d) and len(set(model.labels_)) == k
        )

    assert_usually(claim)


def fit_with_warnings(X, k, seed, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = FuzzyCMeans(k, random_state=seed, **options).fit(X)
    return model, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    "metric, draw",
    [
        ("correlation", "standard_normal"),
        ("cosine", "standard_normal"),
        ("euclidean", "exponential"),
        *(
            pytest.param("euclidean", draw, marks=pytest.mark.large)
            for draw in ("normal", "random", "poisson")
        ),
    ],
)
def test_noise_has_no_members_and_a_warning_says_so(metric, draw):
    def claim(seed):
        rng = np.random.default_rng(seed)
        shape, k = ((3000, 17), 4) if seed < 2 else (rng.integers([300, 5], [1000, 40]), rng.integers(3, 9))
        X = getattr(rng, draw)(size=tuple(shape)) * rng.uniform(0.1, 100)
        model, said = fit_with_warnings(X, k, seed, metric=metric)
        return len(said) == 1 and "no clusters" in said[0] and model.memberships_.max() < 1.1 / k

    assert_usually(claim)


def test_noise_is_flat_on_every_back_end(backend):
    X = np.random.default_rng(0).normal(size=(150, 17))
    with pytest.warns(ConvergenceWarning, match="no clusters"):
        model = FuzzyCMeans(4, metric="correlation", random_state=0).fit(X)
    assert_close(model.memberships_, 0.25)
    assert not any(map(len, model.members())) and model.m_ > 16 / 14


@pytest.mark.large
def test_m_stops_at_the_floor_on_noise_that_is_not_quite_round():
    def claim(seed):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(1000, 17)) * np.r_[1.25, np.ones(16)]
        model, said = fit_with_warnings(X, 8, seed)
        return (
            model.m_ > 17 / 15
            and "no clusters" in "".join(said)
            and sum(map(len, model.members())) < 0.05 * len(X)
        )

    assert_usually(claim)


def test_a_cycle_keeps_its_members_until_its_times_are_shuffled():
    def claim(seed):
        rng = np.random.default_rng(seed)
        X = cycle(rng, 600)
        (real, said), (shuffled, _) = (
            fit_with_warnings(rows, 6, seed, metric="correlation") for rows in (X, rng.permuted(X, axis=1))
        )
        return not said and sum(map(len, real.members())) > 200 and not any(map(len, shuffled.members()))

    assert_usually(claim)


def test_groups_that_favour_no_direction_are_not_noise():
    def claim(seed):
        X = gaussians(np.random.default_rng(seed), 40, np.r_[np.eye(6), -np.eye(6)] * 6)
        return len(set(FuzzyCMeans(12, random_state=seed).fit_predict(X))) == 12

    assert_usually(claim)


def test_noise_of_four_features_keeps_the_customary_m():
    assert_usually(
        lambda seed: fit_with_warnings(np.random.default_rng(seed).random((300, 4)), 3, seed)[0].m_ == 2
    )


def test_a_given_m_is_obeyed_with_a_warning_that_suggests_a_working_one():
    X, _ = load_digits(return_X_y=True)
    with pytest.warns(ConvergenceWarning, match=r"collapsed.*m=1\.\d+") as caught:
        assert FuzzyCMeans(10, m=2, random_state=0).fit(X[:600]).m_ == 2
    suggested = float(str(caught[0].message).rsplit("m=", 1)[1].rstrip("."))
    assert len(set(FuzzyCMeans(10, m=suggested, random_state=0).fit_predict(X[:600]))) == 10


def test_restarts_keep_the_lowest_objective(backend):
    X, _ = blobs(120, 2, 6, spread=0.4)
    one, many = (FuzzyCMeans(6, m=1.5, init="random", n_init=n, random_state=1).fit(X) for n in (1, 12))
    assert many.objective_ <= one.objective_


def test_restarts_find_the_best_start():
    def claim(seed):
        X = gaussians(rng := np.random.default_rng(seed), 20, separate_centers(rng, 5, 2))
        many, best = (
            FuzzyCMeans(5, m=1.5, init=init, n_init=n, random_state=seed).fit(X).objective_
            for init, n in (("random", 20), ("k-means", 1))
        )
        return many < 1.001 * best

    assert_usually(claim)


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
    def claim(seed):
        centers = [[0, 0, 0, 0], [4, 0, 0, 0], [0, 12, 0, 0]]
        X = gaussians(np.random.default_rng(seed), [4000, 4000, 40], centers)
        auto, two = (np.bincount(fit_with_warnings(X, 3, seed, m=m)[0].labels_).min() for m in ("auto", 2))
        return auto < 400 < two

    assert_usually(claim)
