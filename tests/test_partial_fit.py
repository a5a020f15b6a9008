"""Learning from batches: each centre is the mean of all that it was given, and keeps its number."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize

from gpuclust import FuzzyCMeans, KMeans
from tests.emulator import to_device, to_host
from tests.helpers import assert_close, blobs, topics

BOTH = pytest.mark.parametrize("kind", [KMeans, FuzzyCMeans])
STORED = sorted((Path(__file__).parent / "stored").glob("format*/[kf][mu]*.pickle"))


def fed(model, X, batches, **options):
    for rows in np.array_split(np.arange(X.shape[0]), batches):
        model.partial_fit(X[rows], **{name: value[rows] for name, value in options.items()})
    return model


def miss(model, points):
    """Return the greatest distance from one of some points to its nearest centre."""
    return cdist(points, model.cluster_centers_).min(axis=1).max()


@pytest.mark.parametrize("holder", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_centre_is_the_weighted_mean_of_all_its_rows(backend, metric, holder):
    X, truth = blobs(240, 5, 3)
    weights = np.random.default_rng(0).random(240) * np.repeat([1e4, 1, 1e3], 80)
    model = KMeans(3, metric=metric, random_state=0).fit(holder(X[:80]), sample_weight=weights[:80])
    numbers = model.predict(X)
    fed(model, holder(X[80:]), 4, sample_weight=weights[80:])
    rows = normalize(X) if metric == "cosine" else X
    means = np.array([np.average(rows[numbers == j], 0, weights[numbers == j]) for j in range(3)])
    assert adjusted_rand_score(truth, numbers) == 1 and model.backend_ == backend
    assert_close(model.cluster_centers_, normalize(means) if metric == "cosine" else means, 1e-6)
    assert np.array_equal(model.labels_, numbers[-40:])
    assert_close(model.inertia_, -model.score(X[-40:], sample_weight=weights[-40:]))


def test_each_feature_is_the_mean_of_its_observed_cells_even_row_by_row():
    X = 100 + np.random.default_rng(0).standard_normal((60, 4))
    X[:, 1:][np.random.default_rng(1).random((60, 3)) < 0.5] = X[:5, 3] = np.nan
    model = fed(KMeans(1, nan_policy="omit", random_state=0), X, 60)
    counted = ~np.isnan(X) / (~np.isnan(X)).sum(axis=1, keepdims=True)
    assert_close(model.cluster_centers_[0], np.nansum(counted * X, axis=0) / counted.sum(axis=0))


@BOTH
def test_gapped_batches(backend, kind):
    X, truth = blobs(200, 8, 3)
    X[:, 2:][np.random.default_rng(1).random((200, 6)) < 0.4] = X[100:150, 0] = np.nan
    model = fed(kind(3, nan_policy="omit", random_state=0), X, 4)
    assert adjusted_rand_score(truth, model.predict(X)) > 0.95
    before = model.cluster_centers_
    with pytest.warns(UserWarning, match="cannot be compared"):
        assert model.partial_fit(X[:2] * np.nan).labels_.tolist() == [-1, -1]
    assert np.array_equal(model.cluster_centers_, before)


def test_fuzzy_centres_follow_the_single_pass_formula(backend):
    X = blobs(200, 3, 3, spread=2)[0]
    model = FuzzyCMeans(3, m=2, tol=1e-10, random_state=0).fit(X[:150])
    old, pulls = model.cluster_centers_, (model.memberships_**2).sum(axis=0)[:, None]
    new = model.partial_fit(X[150:]).memberships_ ** 2
    assert_close(
        model.cluster_centers_, (pulls * old + new.T @ X[150:]) / (pulls + new.sum(axis=0)[:, None]), 1e-7
    )
    assert_close(model.memberships_, model.predict_proba(X[150:]))
    assert_close(model.objective_, -model.score(X[150:]))


@BOTH
@pytest.mark.parametrize(("late_share", "late_batches"), [(1.0, 1), (0.25, 4), (0.02, 25)])
def test_a_late_cluster_takes_the_number_of_the_least_useful_centre(kind, late_share, late_batches):
    centers = np.array([[0, 0, 0], [20, 0, 0], [0, 20, 0], [25, 25, 25]])
    for seed in range(4):
        rng = np.random.default_rng(seed)
        model = fed(
            kind(4, random_state=seed), centers[rng.integers(3, size=4_000)] + rng.normal(size=(4_000, 3)), 20
        )
        owners = cdist(model.cluster_centers_, centers[:3]).argmin(axis=1)
        for _ in range(late_batches):
            labels = np.where(rng.random(200) < late_share, 3, rng.integers(3, size=200))
            model.partial_fit(centers[labels] + rng.normal(size=(200, 3)))
        assert miss(model, centers) < 0.9
        numbers = model.predict(centers)
        assert owners[numbers[:3]].tolist() == [0, 1, 2]


@BOTH
def test_sorted_batches_and_many_new_clusters_at_once(kind):
    for seed in range(3):
        X, truth = blobs(3_000, 8, 20, spread=0.5, seed=seed)
        order = np.argsort(np.minimum(truth, 12), kind="stable")
        model = fed(kind(20, random_state=seed), X[order], 15)
        assert adjusted_rand_score(truth, model.predict(X)) > 0.99


@BOTH
def test_a_first_batch_smaller_than_k(kind):
    X, truth = blobs(600, 30, 6)
    model = kind(6, random_state=0).partial_fit(X[[0, 0, 1]])
    assert len(np.unique(model.cluster_centers_.round(6), axis=0)) == 2 and len(model.labels_) == 3
    fed(model, X[:100], 100)
    assert adjusted_rand_score(truth, model.predict(X)) == 1
    if kind is FuzzyCMeans:
        assert np.median(fed(model, X[100:], 2).memberships_.max(axis=1)) > 0.8


def test_an_automatic_m_keeps_the_centres_apart_whatever_the_batches():
    X, truth = blobs(1_500, 60, 12, spread=7)
    for batches in (3, 100):
        model = fed(FuzzyCMeans(12, random_state=0), X, batches)
        assert model.m_ < 2 and adjusted_rand_score(truth, model.predict(X)) > 0.9
    with pytest.warns(ConvergenceWarning, match="collapsed") as caught:
        FuzzyCMeans(12, m=2, random_state=0).partial_fit(X)
    assert caught[0].filename == __file__


@BOTH
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("first", "later"), [(1, 1e6), (1e-25, 1e25), (1e25, 1e-25)])
def test_later_batches_on_another_scale(kind, dtype, first, later):
    X = (blobs(200, 3, 1)[0] + 30).astype(dtype)
    model = kind(2, random_state=0).partial_fit(X * dtype(first))
    fed(model, X * dtype(later), 2)
    found = np.sort(model.cluster_centers_[:, 0].astype(float))
    if later > first:  # a second centre among the large rows saves less than one for the small rows
        assert_close(found[1], X[:, 0].mean() * later, 0.02)
    assert found[0] < 0.01 * found[1] and np.isfinite(model.objective_)
    assert np.array_equal(model.labels_, model.predict(X[100:] * dtype(later)))


def test_many_small_updates_are_not_lost_to_float32():
    model = KMeans(1).fit(np.ones((2, 1), np.float32), sample_weight=[1e8, 1e8])
    fed(model, np.full((400, 1), 2, np.float32), 200)
    assert model.cluster_centers_.dtype == np.float32
    assert_close(model.cluster_centers_[0, 0], 1 + 2e-6, 1e-7)


@BOTH
def test_given_centres_keep_their_numbers_until_their_rows_come(kind):
    X, truth = blobs(300, 4, 3)
    init = np.array([X[truth == j].mean(axis=0) for j in range(3)]) + 0.5
    model = fed(kind(3, init=init), X[np.argsort(truth)], 6)
    assert np.array_equal(model.predict(X), truth)


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_model_goes_on_as_a_fresh_one_does(path):
    model, X = pickle.loads(path.read_bytes()), np.load(path.with_suffix(".npz"))["X"]
    before, numbers = model.cluster_centers_, model.predict(X)
    if "cosine" not in path.stem and isinstance(model, KMeans):
        sizes, members = np.bincount(model.labels_)[:, None], np.eye(3)[numbers]
        expected = (sizes * before + members.T @ X) / (sizes + members.sum(axis=0)[:, None])
        assert_close(model.partial_fit(X).cluster_centers_, expected, 1e-9)
    else:
        assert 0 < np.abs(model.partial_fit(X).cluster_centers_ - before).max() < 0.1 * np.ptp(before)
    assert np.array_equal(model.labels_, numbers)


@BOTH
def test_pickling_between_batches_changes_no_bit_and_fit_starts_afresh(kind):
    X = blobs(900, 4, 5, spread=3)[0]
    straight, stored = fed(kind(5, random_state=0), X, 9), kind(5, random_state=0)
    for batch in np.split(X, 9):
        stored = pickle.loads(pickle.dumps(stored.partial_fit(batch)))
    assert np.array_equal(straight.cluster_centers_, stored.cluster_centers_)
    again = (model.fit(X[:99]).partial_fit(X[99:]).cluster_centers_ for model in (stored, clone(stored)))
    assert np.array_equal(*again)


@BOTH
def test_a_bad_batch_leaves_the_model_as_it_was(kind):
    X = blobs(60, 3, 2)[0]
    model = kind(2, random_state=0)
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(X * np.nan)
    with pytest.raises(NotFittedError):
        model.predict(X)
    before = pickle.dumps(model.partial_fit(X))
    for bad, words in ((X * np.inf, "infinity"), (X[:, :2], "features"), (X[:0], "0 sample")):
        with pytest.raises(ValueError, match=words):
            model.partial_fit(bad)
    with pytest.raises(ValueError, match="sample_weight"):
        model.partial_fit(X, sample_weight=-np.ones(60))
    assert pickle.dumps(model) == before
    with pytest.raises(ValueError, match="n_clusters=3"):
        model.set_params(n_clusters=3).partial_fit(X)


@BOTH
def test_device_batches(cuda, kind):
    X = blobs(120, 3, 3)[0]
    expected = fed(kind(3, random_state=0), X, 2)
    on_device = kind(3, random_state=0).partial_fit(to_device(X[:60])).partial_fit(to_device(X[60:]))
    assert np.array_equal(to_host(on_device.labels_), expected.labels_)
    assert_close(on_device.cluster_centers_, expected.cluster_centers_, 1e-4)


def test_a_stream_comes_close_to_one_full_fit():
    ratios = []
    for seed in range(4):
        X = blobs(12_000, 6, 25, spread=2.5, seed=seed)[0]
        ratios.append(
            fed(KMeans(25, random_state=seed), X, 40).score(X) / -KMeans(25, random_state=0).fit(X).inertia_
        )
    assert max(ratios) < 1.02


def test_batches_of_text():
    rows, truth = topics(3_000, 20_000, 5, words=60)
    model = fed(KMeans(5, metric="cosine", random_state=0), rows, 10)
    assert adjusted_rand_score(truth, model.predict(rows)) > 0.95


def test_borders_go_on_moving_where_no_gaps_hold_them():
    ratios = []
    for seed in range(4):
        X = np.random.default_rng(seed).random((100_000, 6), np.float32)
        full = KMeans(40, random_state=0).fit(X).inertia_
        ratios.append(fed(KMeans(40, random_state=seed), X, 200).score(X) / -full)
    assert max(ratios) < 1.02


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_compiled_batches_follow_the_definition(metric):
    X = blobs(6_000, 20, 9, spread=4)[0]  # some of the 6 clusters hold two groups
    weights = np.random.default_rng(0).integers(0, 3, len(X))
    ours, expected = (
        fed(KMeans(6, init=X[:6], metric=metric, backend=name), X, 20, sample_weight=weights)._summary
        for name in ("numba", "numpy")
    )
    assert np.array_equal(ours.owners, expected.owners) and np.abs(ours.leads).max() > 0
    assert_close(ours.parts.means, expected.parts.means, 1e-9, 1e-12)
    assert_close(ours.clusters.means, expected.clusters.means, 1e-9, 1e-12)
    assert_close(ours.leads, expected.leads, 1e-7, 1e-11)
    assert_close(ours.schedule.surplus, expected.schedule.surplus)
