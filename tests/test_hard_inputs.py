"""Values that break other clustering libraries, for the centre methods on every back end."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

from gpuclust import FuzzyCMeans, KMeans, metrics
from tests.helpers import assert_close, blobs

both = pytest.mark.parametrize("kind", [KMeans, FuzzyCMeans])
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@dtypes
@pytest.mark.filterwarnings("ignore:With m=")
@pytest.mark.parametrize("m", [1.0001, 50])
def test_extreme_fuzzifiers(backend, m, dtype):
    X = (blobs(160, 2, 8, spread=0.3)[0] / 100).astype(dtype)
    start = X[:8] + dtype(1e-3)
    with np.errstate(all="raise"):
        model = FuzzyCMeans(8, m=m, init=start, max_iter=3, tol=0).fit(X)
    assert_close(model.memberships_.sum(axis=1), 1, 1e-5)
    expected = FuzzyCMeans(8, m=m, init=start, max_iter=3, tol=0, backend="numpy").fit(X.astype(float))
    assert_close(model.cluster_centers_, expected.cluster_centers_, atol=1e-5)
    assert not np.array_equal(model.cluster_centers_, start)


@dtypes
@pytest.mark.parametrize("m", [1.3, 2])
def test_rows_on_centres(backend, m, dtype):
    model = FuzzyCMeans(3, m=m, random_state=0).fit(blobs(90, 9, 3, dtype=dtype)[0])
    assert np.array_equal(model.predict_proba(model.cluster_centers_), np.eye(3))
    model.cluster_centers_[1] = model.cluster_centers_[0]
    assert model.predict_proba(model.cluster_centers_[:1]).tolist() == [[0.5, 0.5, 0]]


def test_tiny_float32_inertia(backend):
    X = np.array([[-1.0001], [-0.9999], [0.9999], [1.0001]], np.float32)
    assert_close(KMeans(2, random_state=0).fit(X).inertia_, 4.0e-8, 1e-3)


@both
@pytest.mark.parametrize("d", [2, 20])
@pytest.mark.parametrize("offset", [1e4, -1e6])
def test_float32_with_a_large_offset_gives_float64s_labels(backend, kind, d, offset):
    X = (blobs(400, d, 4, spread=6)[0] + offset).astype(np.float32)
    options = {"init": X[:4], "max_iter": 10}
    model, expected = kind(4, **options).fit(X), kind(4, **options).fit(X.astype(np.float64))
    assert np.array_equal(model.labels_, expected.labels_)
    assert np.array_equal(model.predict(X), model.labels_)
    assert_close(model.cluster_centers_ - offset, expected.cluster_centers_ - offset, atol=1e-3)


@both
@pytest.mark.parametrize("d", [2, 20])
def test_tight_clusters_very_far_apart(backend, kind, d):
    X, y = blobs(400, d, 4, spread=0.1)
    X[y < 2] *= 0.1
    X[y >= 2] += 1e6
    labels = kind(4, random_state=0).fit_predict(X.astype(np.float32))
    assert len(set(zip(labels, y, strict=True))) == len(set(labels)) == 4


@both
@pytest.mark.parametrize(
    ("dtype", "unit"),
    [("f4", 1e-30), ("f4", 1e30), ("f8", 1e-30), ("f8", 1e30), ("f8", 1e-250), ("f8", 1e250)],
)
def test_units_change_no_label(backend, kind, dtype, unit):
    X, _ = blobs(150, 3, 4)
    expected, model = (kind(4, n_init=1, random_state=0).fit((X * u).astype(dtype)) for u in (1, unit))
    assert np.array_equal(model.labels_, expected.labels_)
    assert_close(model.cluster_centers_ / unit, expected.cluster_centers_, atol=1e-3)
    if 1e-100 < unit < 1e100:
        assert_close(model.objective_, expected.objective_ * unit**2, 1e-4)


@both
@dtypes
@pytest.mark.parametrize("distinct", [1, 3])
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_fewer_distinct_rows_than_clusters(backend, kind, dtype, distinct, init):
    X = np.tile(np.array([[0.1, 0.7], [-0.3, 0.9], [3.3, -0.1]], dtype)[:distinct], (37, 1))
    with pytest.warns(ConvergenceWarning, match="distinct"):
        model = kind(5, init=init, random_state=0).fit(X)
    assert model.n_iter_ < 10
    assert len(set(model.labels_)) == distinct
    assert_close(model.cluster_centers_[model.labels_], X, 1e-6)


def test_an_emptied_cluster_is_refilled(backend):
    X = np.array([[1.0], [2.0], [3.0]])
    model = KMeans(3, init=[[4.0], [0.0], [1.0]]).fit(X)
    assert np.array_equal(model.labels_, model.predict(X))
    assert sorted(model.labels_) == [0, 1, 2]
    assert model.inertia_ == 0


def test_exact_ties_go_to_the_lowest_number(backend):
    X = np.indices((9, 9)).reshape(2, -1).T.astype(np.float32)
    model = KMeans(4, random_state=0).fit(X)
    assert np.array_equal(model.labels_, model.predict(X))
    model.cluster_centers_ = np.array([[6, 6], [2, 2], [2, 6], [6, 2]], np.float32)
    assert model.predict([[4, 4], [2, 4], [4, 2]]).tolist() == [0, 1, 1]


@both
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_rows_of_zero_weight_move_nothing(backend, kind, init):
    X, _ = blobs(150, 2, 3, spread=0.3)
    weights = (np.arange(150) % 5 > 0).astype(float)
    wild = np.where(weights[:, None] > 0, X, 1e4 * X)
    models = [kind(3, init=init, random_state=0).fit(rows, sample_weight=weights) for rows in (X, wild)]
    assert_close(models[1].cluster_centers_, models[0].cluster_centers_, 1e-9)


@both
@pytest.mark.parametrize("weight", [1e-200, 1e200])
def test_weights_in_any_units(backend, kind, weight):
    X, _ = blobs(100, 2, 3, dtype=np.float32)
    expected, model = (kind(3, init=X[:3]).fit(X, sample_weight=w) for w in (None, np.full(100, weight)))
    assert_close(model.cluster_centers_, expected.cluster_centers_, 1e-5)
    assert_close(model.objective_, expected.objective_ * weight, 1e-5)


@both
def test_one_wild_row_does_not_blur_the_rest(backend, kind):
    X, y = blobs(200, 2, 3, spread=0.3, dtype=np.float32)
    X[0], y[0] = 1e20, 3
    labels = kind(4, random_state=0).fit_predict(X)
    assert len(set(zip(labels, y, strict=True))) == len(set(labels)) == 4


@both
@pytest.mark.parametrize("d", [2, 20])
@pytest.mark.parametrize("fill", [np.finfo(np.float32).min, 9.96921e36])
def test_fill_values_do_not_blur_the_rest(backend, kind, d, fill):
    X, y = blobs(120, d, 3, spread=0.3, dtype=np.float32)
    X /= 100
    clean = kind(3, n_init=1, random_state=0).fit(X)
    X[:2], y[:2] = fill, 3
    labels = kind(4, n_init=1, random_state=0).fit_predict(X)
    assert len(set(zip(labels, y, strict=True))) == len(set(labels)) == 4
    assert np.array_equal(clean.predict(X)[2:], clean.labels_[2:])
    assert_close(metrics.pairwise_distances(X[:9], X[9:20]), cdist(X[:9], X[9:20]), 1e-6)


def test_a_fill_value_that_float64_cannot_square_is_named():
    X, _ = blobs(120, 2, 3)
    X[7] = np.finfo(float).min
    with pytest.raises(ValueError, match=r"as large as 1.8e\+308.*missing"):
        KMeans(3).fit(X)


@pytest.mark.parametrize("seed", range(3))
def test_random_starts_on_copies_of_one_row_part(seed):
    X = np.random.default_rng(0).integers(0, 3, (300, 2))
    assert len(set(FuzzyCMeans(5, init="random", random_state=seed).fit_predict(X))) == 5


@both
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("d", "sizes", "far"), [(16, [8000, 8000, 8, 8], 50), (3, [10_000, 10_000, 10], 30)])
def test_small_far_groups_get_their_centres(kind, d, sizes, far, seed):
    y, centers = np.repeat(range(len(sizes)), sizes), np.zeros((4, d))
    centers[1, 0], centers[2:, 1] = 4, (far, -far)
    X = centers[y] + np.random.default_rng(0).standard_normal((len(y), d))
    assert_close(
        np.sort(np.bincount(kind(len(sizes), random_state=seed).fit_predict(X))), sorted(sizes), 0.05
    )


@pytest.mark.parametrize("unit", [1e-15, 1e-25, 1e-36])
@pytest.mark.parametrize("ordinary", [1, 150])
def test_tiny_float32_rows_beside_ordinary_ones(backend, unit, ordinary):
    tiny, y = blobs(90, 3, 3, spread=0.3)
    X = np.vstack([tiny * unit, np.ones((ordinary, 3))]).astype(np.float32)
    model = KMeans(4, init=X[[*np.unique(y, return_index=True)[1], 90]], tol=0).fit(X)
    assert model.labels_.tolist() == model.predict(X).tolist() == [*y, *[3] * ordinary]
    assert model.predict(X[:90]).tolist() == y.tolist()
    assert_close(metrics.pairwise_distances(X), cdist(X, X), 1e-6)


def test_tiny_cells_in_ordinary_rows_keep_float32(backend):
    X = np.float32([[1, 1e-30], [1e-30, 1], [0, 0], [1e-17, 0]])
    assert KMeans(2, init=X[:2]).fit(X).cluster_centers_.dtype == np.float32
