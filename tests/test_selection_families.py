"""What BestK answers by default, as rates over seeds."""

from functools import partial

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris, load_wine, make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

from gpuclust import BestK, KMeans, datasets
from tests import families
from tests.families import B3, ONE_CLOUD, assert_usually, gaussians

pytestmark = pytest.mark.filterwarnings("ignore:The best k is", "ignore:From k=")
large = partial(pytest.param, marks=pytest.mark.large)


def search(family, seed, estimator=None, **options):
    X = family(np.random.default_rng(seed))
    return BestK(estimator, random_state=seed, backend="numba", **options).fit(X)


def assert_finds(k, family, **options):
    def claim(seed):
        found = search(family, seed, **options)
        return (found.best_k_, found.has_structure_) == (k, True)

    assert_usually(claim)


@pytest.mark.parametrize(
    "k, family",
    [
        (3, families.grey_levels),
        large(3, partial(families.grey_levels, rows=[33_333])),
        (3, families.rounded_blobs),
        (2, families.two_groups_of_ratings),
        large(2, families.two_groups_of_log_counts),
    ],
)
def test_groups_of_rounded_values(k, family):
    assert_finds(k, family)


@pytest.mark.parametrize(
    "name",
    [large(name) if name in ("few wide rows", "rounded and correlated") else name for name in ONE_CLOUD],
)
def test_one_cloud_has_no_structure(name):
    assert_usually(lambda seed: search(ONE_CLOUD[name], seed).has_structure_ is False)


@pytest.mark.parametrize(
    "metric, family",
    [
        ("cosine", lambda rng: rng.normal(size=(300, 3))),
        large("cosine", lambda rng: rng.integers(1, 4, (300, 3))),
        large("correlation", partial(families.cycle, n=400)),
    ],
    ids=["directions", "ratings", "cycle"],
)
def test_one_cloud_of_normalised_rows_has_no_structure(metric, family):
    assert_usually(lambda seed: not search(family, seed, KMeans(metric=metric)).has_structure_)


def test_the_result_tells_groups_from_a_continuum_and_does_not_call_that_noise():
    cloud = str(search(families.cycle, 0, KMeans(metric="correlation")))
    groups = str(search(families.rounded_blobs, 0))
    assert "one continuous cloud" in cloud and "cycle" in cloud and "noise" not in cloud
    assert "fall into groups" in groups and "cloud" not in groups and "Rounded columns" in groups


@pytest.mark.parametrize("k, n", [(20, 500), (50, 2000), large(100, 2000)])
def test_more_clusters_than_the_rule_of_thumb(k, n):
    assert_finds(k, families.many_blobs(k, n))


def test_a_grid_is_searched_past_the_optima_of_its_blocks():
    grid = np.indices((8, 8)).reshape(2, -1).T * 8
    assert_usually(lambda seed: search(lambda rng: gaussians(rng, 15, grid), seed).best_k_ == 64, range(5), 0)


@pytest.mark.large
def test_seventy_seven_topics_in_wide_rows():
    def topics(rng):
        sizes = 40 + rng.multinomial(10_000 - 40 * 77, rng.dirichlet(np.full(77, 5)))
        X = gaussians(rng, sizes, rng.normal(size=(77, 384)), rng.uniform(0.8, 1.5)).astype(np.float32)
        return X / np.linalg.norm(X, axis=1, keepdims=True)

    assert_finds(77, topics)


def test_small_clusters_beside_large_ones_are_counted():
    assert_finds(6, families.small_beside_large)


@pytest.mark.large
def test_a_far_group_that_a_uniform_sample_misses_is_counted():
    sizes, centers = [70_000, 70_000, 70_000, 2], [[0, 0], [20, 0], [0, 20], [900, 900]]

    def claim(seed):
        found = search(lambda rng: gaussians(rng, sizes, centers), seed)
        return found.n_samples_searched_ == 20_000 and sorted(np.bincount(found.labels_)) == sorted(sizes)

    assert_usually(claim)


@pytest.mark.parametrize(
    "sizes, d",
    [
        ([20] * 5, 40),
        large([40] * 12, 10),
        large([900, 900, 30, 30, 12, 12], 30),
        large([1500, 150, 60, 15, 15], 8),
    ],
)
def test_blobs_of_any_size_and_dimension(sizes, d):
    assert_finds(len(sizes), lambda rng: make_blobs(sizes, d, random_state=rng.integers(2**31))[0])


def test_a_handful_of_rows_is_not_cut_into_singletons():
    assert_finds(3, lambda rng: gaussians(rng, rng.integers(4, 8), B3, 0.3))


def test_a_few_rows_of_very_many_features():
    assert_finds(3, lambda rng: gaussians(rng, 25, rng.uniform(-10, 10, (3, 600)), rng.uniform(5, 15)))


def test_two_groups_on_a_line():
    assert_finds(2, lambda rng: gaussians(rng, 300, [[0], [rng.uniform(4, 7)]]))


@pytest.mark.parametrize(
    "make", [large("make_squares"), large("make_unbalanced"), "make_overlapping", "make_subclusters"]
)
def test_every_generator(make):
    assert_finds(5, lambda rng: getattr(datasets, make)(random_state=rng)[0])


@pytest.mark.large
def test_clusters_over_background_noise_stay_whole():
    def claim(seed):
        X, y = datasets.make_noisy(random_state=seed)
        found = search(lambda _: X, seed)
        # A patch of the background may get a centre of its own.
        whole = adjusted_rand_score(y[y >= 0], found.labels_[y >= 0]) > 0.99
        return whole and found.has_structure_ and found.best_k_ <= 7

    assert_usually(claim)


def test_the_thesis_experiment():
    estimator = KMeans(init="random", n_init=30, refine=False, objective="weighted_inertia")
    options = {"estimator": estimator, "k_range": range(2, 16), "index": "davies_bouldin"}
    assert_finds(5, lambda rng: datasets.make_squares(500, random_state=rng)[0], **options)


@pytest.mark.parametrize("load, least", [(load_iris, 0.5), (load_wine, 0.8), large(load_digits, 0.55)])
def test_real_groups(load, least):
    X, y = load(return_X_y=True)

    def claim(seed):
        found = search(lambda _: scale(X) if load is load_wine else X, seed)
        return found.has_structure_ and adjusted_rand_score(y, found.labels_) > least

    assert_usually(claim)


def test_the_gap_statistic_answers_one_for_one_cloud():
    def claim(seed):
        family = ONE_CLOUD[["uniform", "Gaussian", "uniform ratings"][seed % 3]]
        return search(lambda rng: family(rng)[:200], seed, index="gap", k_range=range(1, 7)).best_k_ == 1

    assert_usually(claim)


def test_the_gap_statistic_counts_separate_clusters():
    def claim(seed):
        k, d = 2 + seed % 4, 1 + seed % 5
        family = lambda rng: gaussians(rng, 50, families.separate_centers(rng, k, d))  # noqa: E731
        return search(family, seed, index="gap", k_range=range(1, 8)).best_k_ == k

    assert_usually(claim)
