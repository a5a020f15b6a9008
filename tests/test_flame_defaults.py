"""FLAME's defaults on families of data. Each seed also varies the size, the spread or the dimension."""

import pickle

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

from gpuclust import FLAME
from gpuclust.datasets import make_noisy


def assert_on_most_seeds(holds):
    failing = [seed for seed in range(20) if not holds(np.random.default_rng(seed))]
    assert len(failing) <= 1, f"Seeds {failing} fail."


def finds(X, y, least=0.95, **options):
    model = FLAME(**options).fit(X)
    return model.n_clusters_ == y.max() + 1 and adjusted_rand_score(y, model.labels_) >= least


def blobs_at(rng, n, centers, d=2, spread=1.0):
    y, centers = np.arange(n) % len(centers), np.array(centers, float)
    X = rng.normal(size=(n, d)) * np.broadcast_to(spread, len(centers))[y, None]
    X[:, : centers.shape[1]] += centers[y]
    return X, y


def three_blobs(rng, n, d=2, spread=1.0):
    return blobs_at(rng, n, [[0, 0], [12, 0], [0, 12]], d, spread)


def jittered(rng, X, y, copies, jitter):
    source = np.repeat(np.arange(len(X)), copies)
    return X[source] + rng.normal(scale=jitter, size=X[source].shape), y[source]


def documents(rng, n, n_topics, n_stories):
    """Unit rows on broad topics, and tight stories of about 15 rows within those."""
    topics = rng.normal(size=(n_topics, 256))
    y = rng.integers(n_topics, size=n + n_stories)
    X = 0.55 * topics[y] + rng.normal(size=(len(y), 256))
    X, y = jittered(rng, X, y, np.append(np.ones(n, int), rng.integers(12, 20, n_stories)), 0.25)
    return X / np.linalg.norm(X, axis=1, keepdims=True), y


def seed_from(rng):
    return int(rng.integers(1 << 30))


def test_a_far_row_is_an_outlier_in_fit_and_predict():
    def holds(rng):
        d = rng.choice([2, 3, 10])
        X, y = three_blobs(rng, rng.integers(150, 2000), d, [1, 1, 0.5])
        far = np.full((1, d), rng.choice([30, 1000]))
        model = FLAME().fit(np.vstack([X, far]))
        return (
            model.memberships_[-1, -1] == 1
            and adjusted_rand_score(y, model.labels_[:-1]) > 0.97
            and np.array_equal(FLAME().fit(X).predict_proba(far).toarray(), [[0, 0, 0, 1]])
        )

    assert_on_most_seeds(holds)


def test_random_vectors_are_outliers_among_embeddings():
    def holds(rng):
        X, _ = documents(rng, rng.integers(700, 1300), rng.integers(3, 8), 0)
        model = FLAME(metric="cosine").fit(X[200:])
        strangers = model.predict(rng.normal(size=(100, 256)))
        return np.mean(strangers == -1) >= 0.9 and np.mean(model.predict(X[:200]) == -1) <= 0.03

    assert_on_most_seeds(holds)


def test_background_noise_is_set_aside():
    def holds(rng):
        X, y = make_noisy(rng.integers(4000, 6000), random_state=rng)
        model = FLAME().fit(X)
        aside, moved = model.labels_ == -1, X + rng.normal(scale=0.01, size=X.shape)
        return (
            model.n_clusters_ == 5
            and aside[y < 0].mean() >= 0.6
            and aside[y >= 0].mean() <= 0.02
            and np.mean(model.predict(moved[y >= 0]) == -1) <= 0.02
        )

    assert_on_most_seeds(holds)


def test_background_noise_in_five_dimensions():
    def holds(rng):
        X, y = make_noisy(rng.integers(2000, 3000), n_features=5, random_state=rng)
        aside = FLAME().fit_predict(X) == -1
        return aside[y < 0].mean() >= 0.6 and aside[y >= 0].mean() <= 0.01

    assert_on_most_seeds(holds)


def test_predict_sets_aside_what_fit_would():
    X, _ = make_noisy(4000, random_state=0)
    new = np.random.default_rng(0).uniform(-20, 120, (40, 2))
    refitted = FLAME().fit_predict(np.vstack([X, new]))[len(X) :] == -1
    assert 10 < refitted.sum() < 40
    assert np.sum((FLAME().fit(X).predict(new) == -1) != refitted) <= 4


@pytest.mark.parametrize(("threshold", "label"), [("auto", -1), (-2, -1), (None, 0)])
def test_each_outlier_rule_holds_in_predict(backend, threshold, label):
    X = 1e-3 * np.random.default_rng(0).random((200, 2))
    model = FLAME(1, outlier_threshold=threshold).fit(X)
    for stored in (model, pickle.loads(pickle.dumps(model))):
        assert list(stored.predict([[5e-4, 5e-4], [1e-2, 1e-2], [1e9, 0]])[1:]) == [label, label]
        assert list(stored.predict([[5e-4, 5e-4]])) == [0]


def test_the_published_algorithm_keeps_the_published_outliers():
    X = np.vstack([np.random.default_rng(0).random((400, 6)), np.full(6, 9)])
    found = FLAME(None).fit(X).outlier_indices_
    assert len(found) > 1
    assert np.array_equal(found, FLAME(None, outlier_threshold=-2).fit(X).outlier_indices_)


@pytest.mark.parametrize("d", [1, 2, 3, 5, 30])
def test_one_blob_stays_whole(d):
    def holds(rng):
        model = FLAME().fit(rng.normal(size=(rng.integers(200, 3000), d)))
        return model.n_clusters_ == 1 and np.mean(model.labels_ == -1) <= 0.01

    assert_on_most_seeds(holds)


def test_clean_blobs_of_any_density_keep_their_rows():
    def holds(rng):
        X, y = three_blobs(rng, rng.integers(300, 4000), rng.choice([2, 3, 8]), [1, 0.03, 1.5])
        return finds(X, y) and np.mean(FLAME().fit_predict(X) == -1) <= 0.01

    assert_on_most_seeds(holds)


def test_a_dense_spike_does_not_make_outliers_of_the_blob_around_it():
    def holds(rng):
        X = rng.normal(size=(1000, rng.choice([2, 5])))
        X[: rng.integers(100, 450)] *= 1e-3
        return np.mean(FLAME().fit_predict(X) == -1) <= 0.02

    assert_on_most_seeds(holds)


def near_copies(rng):
    return jittered(
        rng, *three_blobs(rng, rng.integers(400, 700), rng.choice([2, 5])), rng.integers(2, 7), 1e-3
    )


def gps_fixes(rng):
    X, y = three_blobs(rng, rng.integers(300, 500))
    copies = rng.integers(12, 30) if rng.random() < 0.5 else rng.geometric(0.1, len(X))
    X, y = jittered(rng, X, y, copies, rng.uniform(0.001, 0.005))
    return X / 100 + [48.2, 16.4], y


def one_feature(rng, n=None):
    return blobs_at(rng, n or rng.integers(2000, 20_000), [[0], [12], [24]], 1)


def a_rounded_column(rng):
    X, y = three_blobs(rng, rng.integers(1000, 6000), rng.choice([2, 3]), rng.uniform(0.6, 1.2))
    X[:, 0] = X[:, 0].round()
    return X * rng.uniform(0.1, 10), y


def moons(rng):
    return make_moons(rng.integers(700, 2000), noise=rng.uniform(0.04, 0.06), random_state=seed_from(rng))


def small_circles(rng):
    return make_circles(rng.integers(150, 200), factor=0.5, noise=0.05, random_state=seed_from(rng))


def many_small_blobs(rng):
    k = rng.integers(30, 130)
    return make_blobs(15 * k, 12, centers=k, random_state=seed_from(rng))


@pytest.mark.parametrize(
    "family", [near_copies, gps_fixes, one_feature, a_rounded_column, moons, small_circles, many_small_blobs]
)
def test_auto_finds_the_clusters(family):
    assert_on_most_seeds(lambda rng: finds(*family(rng), least=0.9))


def test_blobs_four_deviations_apart():
    def holds(rng):
        k = rng.integers(2, 5)
        X, y = blobs_at(
            rng, k * rng.integers(500, 1200), [[0, 0], [4, 0], [0, 4], [4, 4]][:k], rng.choice([2, 3, 5])
        )
        return finds(X, y, least=0.7)  # the best possible is 0.88 to 0.91

    assert_on_most_seeds(holds)


def test_a_ball_in_a_bowl():
    """Evenly spaced rows, with a gap of about one spacing between the two."""

    def holds(rng):
        X = np.indices((40, 40)).reshape(2, -1).T - 20 + rng.uniform(-0.3, 0.3, (1600, 2)) + rng.random(2)
        radius = np.hypot(*X.T)
        in_ball, in_bowl = radius < 5.2, (radius > 6.5) & (radius < 12.1) & (X[:, 1] < -0.5)
        return finds(X[in_ball | in_bowl], in_bowl[in_ball | in_bowl].astype(int), least=0.8)

    assert_on_most_seeds(holds)


@pytest.mark.large
def test_200_000_rows_of_one_feature():
    assert_on_most_seeds(lambda rng: finds(*one_feature(rng, 200_000)))


@pytest.mark.large
def test_fifteen_blobs_in_a_million_rows():
    grid = 12 * np.indices((3, 5)).reshape(2, -1).T
    assert_on_most_seeds(lambda rng: finds(*blobs_at(rng, 1_000_000, grid + rng.uniform(-1, 1, (15, 2)))))


def test_tight_stories_do_not_use_up_the_count():
    assert_on_most_seeds(lambda rng: finds(*documents(rng, 1200, 4, 12), 0.8, n_clusters=4, metric="cosine"))


def test_far_knots_do_not_use_up_the_count():
    def holds(rng):
        X, y = blobs_at(rng, rng.integers(1500, 3000), [[0, 0], [rng.uniform(5, 12), 0], [0, 12]])
        knots, _ = jittered(rng, np.array([[90, 90], [-500, 0]]), np.arange(2), rng.integers(3, 30, 2), 0.3)
        labels = FLAME(3).fit_predict(np.vstack([X, knots]))
        return adjusted_rand_score(y, labels[: len(X)]) > 0.9 and (labels[len(X) :] == -1).all()

    assert_on_most_seeds(holds)


def test_far_clusters_of_one_size_merge_and_are_no_knots():
    X, _ = blobs_at(np.random.default_rng(0), 1500, 50 * np.indices((3, 5)).reshape(2, -1).T)
    for n_clusters in (1, 2, 5):
        assert np.mean(FLAME(n_clusters).fit_predict(X) == -1) <= 0.01


def test_small_clusters_count_before_a_large_one_is_cut():
    def holds(rng):
        X, y = make_blobs([600, 600, 50, 50, 15, 15], rng.choice([8, 30]), random_state=seed_from(rng))
        return finds(X, y, 0.98, n_clusters=6) and finds(X, y, 0.98)

    assert_on_most_seeds(holds)


def test_clumps_are_the_clusters_when_that_many_are_asked_for():
    rng = np.random.default_rng(0)
    X, place = jittered(rng, three_blobs(rng, 150)[0], np.arange(150), 15, 1e-4)
    model = FLAME().fit(X)
    assert model.n_clusters_ == 3
    assert adjusted_rand_score(place, model.cut(150)) == 1


@pytest.mark.parametrize("family", [near_copies, a_rounded_column])
def test_a_coarser_view_serves_cut_and_predict_after_storing(backend, family):
    X, y = family(np.random.default_rng(3))
    model = pickle.loads(pickle.dumps(FLAME().fit(X)))
    assert adjusted_rand_score(y, model.labels_) > 0.95
    assert np.array_equal(model.cut("auto"), model.labels_)
    assert np.mean(model.predict(X[:100] + 0.05 * X.std() / 6) == model.labels_[:100]) > 0.95


def test_a_matrix_of_distances_shows_near_copies_too():
    X, y = jittered(rng := np.random.default_rng(0), *three_blobs(rng, 300), 4, 1e-3)
    assert finds(cdist(X, X), y, metric="precomputed")


@pytest.mark.parametrize("recall", [1, 0.95])
def test_ten_stored_neighbours_suffice(recall):
    def holds(rng):
        X, y = blobs_at(rng, 1200, [[0, 0], [6, 0], [0, 6]], 10)
        graph = kneighbors_graph(X, 16, mode="distance")
        # A missed neighbour gives its place to the next one.
        kept = np.argsort(rng.random((1200, 16)) > recall, axis=1, kind="stable")[:, :10]
        lists = (
            np.take_along_axis(part.reshape(-1, 16), kept, 1).ravel() for part in (graph.data, graph.indices)
        )
        return finds(type(graph)((*lists, 10 * np.arange(1201)), graph.shape), y, 0.9, metric="precomputed")

    assert_on_most_seeds(holds)


def test_a_rounded_column_that_arrives_sorted():
    def holds(rng):
        y = rng.integers(rng.integers(2, 6), size=int(rng.integers(20_000, 60_000)))
        values = np.round(rng.normal(rng.uniform(7, 8) * y) / rng.uniform(0.1, 0.4))
        order = values.argsort()
        return finds(values[order, None], y[order])

    assert_on_most_seeds(holds)
