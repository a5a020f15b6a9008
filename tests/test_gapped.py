"""Missing cells under nan_policy="omit", against plain float64 formulas."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

from gpuclust import BestK, FuzzyCMeans, KMeans, plot
from tests.emulator import emulation, to_device, to_host
from tests.helpers import assert_close, blobs

METRICS = ("euclidean", "cosine", "correlation")
ESTIMATORS = [
    KMeans(3, nan_policy="omit", random_state=0),
    FuzzyCMeans(3, m=1.5, nan_policy="omit", random_state=0),
]
BOTH = pytest.mark.parametrize("estimator", ESTIMATORS)
VOID = "cannot be compared"


def gapped(n, d, k, share=0.3, seed=0, dtype=np.float64):
    """Return blobs with a share of their cells missing, but at least three left in each row."""
    X, labels = blobs(n, d, k, seed=seed, dtype=dtype)
    missing = np.random.default_rng(seed + 1).random(X.shape) < share
    X[missing & (missing.sum(axis=1, keepdims=True) <= d - 3)] = np.nan
    return X, labels


def normalised(X, metric):
    X = X.astype(np.float64)
    if metric == "cosine":
        return X / np.sqrt(X.shape[1] * np.nanmean(X**2, axis=1, keepdims=True))
    if metric == "correlation":
        return (X - np.nanmean(X, axis=1, keepdims=True)) / np.nanstd(X, axis=1, ddof=1, keepdims=True)
    return X


def squares(X, centers):
    return X.shape[1] * np.nanmean((X[:, None] - centers) ** 2, axis=2)


def shares(X, centers, m):
    table = squares(X, centers)
    if m is None:
        return np.eye(len(centers))[table.argmin(axis=1)]
    return 1 / ((table[:, :, None] / table[:, None]) ** (1 / (m - 1))).sum(axis=2)


def step(X, weights, centers, m, metric):
    seen = ~np.isnan(X)
    pulls = shares(X, centers, m) ** (m or 1) * (weights * X.shape[1] / seen.sum(axis=1))[:, None]
    means = pulls.T @ np.nan_to_num(X) / (pulls.T @ seen)
    return means / np.linalg.norm(means, axis=1, keepdims=True) if metric == "cosine" else means


@pytest.mark.parametrize("m", [None, 2.0, 1.4])
@pytest.mark.parametrize(
    ("metric", "dtype", "d"), list(zip(METRICS, ("f8", "f4", "f4"), (7, 20, 9), strict=True))
)
def test_a_fit_follows_the_formulas(backend, metric, dtype, d, m):
    (X, truth), weights = gapped(300, d, 5, dtype=dtype), np.random.default_rng(0).integers(0, 4, 300)
    rows, start = normalised(X, metric), blobs(300, d, 5, spread=2)[0][np.unique(truth, return_index=True)[1]]
    options = {"init": start, "metric": metric, "nan_policy": "omit", "max_iter": 4, "tol": 0}
    model = (FuzzyCMeans(5, m=m, **options) if m else KMeans(5, **options)).fit(X, sample_weight=weights)
    centers, tolerance = normalised(start, metric), 1e-9 if dtype == "f8" else 2e-4
    for _ in range(4):
        centers = step(rows, weights, centers, m, metric)
    assert model.backend_ == backend and model.cluster_centers_.dtype == dtype
    assert_close(model.cluster_centers_, centers, tolerance, tolerance)
    assert np.array_equal(model.labels_, squares(rows, centers).argmin(axis=1))
    assert np.array_equal(model.labels_, model.predict(X))
    objective = weights @ (shares(rows, centers, m) ** (m or 1) * squares(rows, centers)).sum(axis=1)
    assert_close([model.objective_, -model.score(X, sample_weight=weights)], [objective] * 2, tolerance)
    if m:
        assert_close(model.memberships_, shares(rows, centers, m), 10 * tolerance, tolerance)
    else:
        assert_close(model.transform(X), np.sqrt(squares(rows, centers)), 10 * tolerance)


@pytest.mark.parametrize("d", [3, 27])
def test_a_long_compiled_run_ends_where_the_formulas_do(d):
    X = np.random.default_rng(0).standard_normal((3_000, d)) / np.arange(1, d + 1) ** 0.5
    X[:1_000, 0] = X[1_000:1_500, 1] = np.nan
    model, centers = KMeans(9, init=X[-9:], tol=0, nan_policy="omit", backend="numba").fit(X), X[-9:]
    for _ in range(model.n_iter_):
        centers = step(X, 1, centers, None, "euclidean")
    assert 20 < model.n_iter_ < 300
    assert_close(model.cluster_centers_, centers, 1e-9)


@BOTH
@pytest.mark.parametrize("metric", METRICS)
def test_omit_on_complete_data_equals_the_default(estimator, metric):
    X = blobs(200, 6, 3)[0]
    found = clone(estimator).set_params(metric=metric).fit(X)
    expected = clone(found).set_params(nan_policy="raise").fit(X)
    assert np.array_equal(found.cluster_centers_, expected.cluster_centers_)
    assert np.array_equal(found.predict(X), expected.labels_) and found.objective_ == expected.objective_


@pytest.mark.parametrize("estimator", [KMeans(9, nan_policy="omit"), FuzzyCMeans(9, nan_policy="omit")])
@pytest.mark.parametrize("backend_name", ["numpy", "numba"])
def test_nine_blobs_with_two_fifths_missing(estimator, backend_name):
    scores = []
    for seed in range(5):
        X, truth = blobs(900, 12, 9, seed=seed)
        X[np.random.default_rng(seed + 1).random(X.shape) < 0.4] = np.nan
        model = clone(estimator).set_params(random_state=seed, backend=backend_name)
        scores.append(adjusted_rand_score(truth, model.fit_predict(X)))
    assert min(scores) >= 0.97


def test_the_search_for_centres_runs_on_every_back_end(backend, size):
    X, truth = gapped(size(140, 7_000), 12, size(7, 70))
    model = KMeans(truth.max() + 1, init="random", n_init=1, nan_policy="omit", random_state=0).fit(X)
    assert adjusted_rand_score(truth, model.labels_) > 0.95


def assert_missing_cells_count(hold):
    """`hold` puts whole numbers and NaN in some holder."""
    X = gapped(60, 6, 3)[0].round()
    held, expected = hold(X), clone(ESTIMATORS[0]).fit(X)
    model = clone(ESTIMATORS[0]).fit(held)
    assert_close(model.cluster_centers_, expected.cluster_centers_, 1e-6)
    assert np.array_equal(model.predict(held), expected.labels_)
    with pytest.raises(ValueError, match='nan_policy="omit"'):
        KMeans(3).fit(held)


def test_masks_and_none_count_as_missing_and_the_default_names_the_option():
    assert_missing_cells_count(lambda X: np.ma.array(np.nan_to_num(X).astype(np.int16), mask=np.isnan(X)))
    assert_missing_cells_count(lambda X: list(np.ma.array(np.nan_to_num(X), mask=np.isnan(X))))
    assert_missing_cells_count(lambda X: np.where(np.isnan(X), None, X).tolist())
    assert_missing_cells_count(lambda X: np.asfortranarray(X, np.float16))


@BOTH
@pytest.mark.parametrize("metric", METRICS)
def test_rows_with_nothing_to_compare(backend, estimator, metric):
    X = gapped(60, 6, 3)[0]
    X[0], X[1], X[2], X[3, 1:] = np.nan, [0, 0, np.nan, 0, 0, 0], [0.1] * 3 + [np.nan] * 3, np.nan
    X[3, 0], count = 5, {"euclidean": 1, "cosine": 2, "correlation": 4}[metric]
    estimator = clone(estimator).set_params(metric=metric, init=blobs(3, 6, 3)[0], max_iter=3)
    with pytest.warns(UserWarning, match=f"{count} of the 60 rows.*{VOID}") as caught:
        model = clone(estimator).fit(X)
    assert len(caught) == 1
    assert np.array_equal(model.labels_ < 0, np.arange(60) < count)
    assert_close(model.cluster_centers_, estimator.fit(X[count:]).cluster_centers_, 1e-9)
    assert_close(model.objective_, estimator.objective_, 1e-9)
    with pytest.warns(UserWarning, match=VOID):
        assert model.predict(X[:1]).tolist() == [-1]
    if isinstance(model, FuzzyCMeans):
        assert_close(model.memberships_[:count], np.full((count, 3), 1 / 3))


@BOTH
def test_a_column_that_is_missing_in_a_cluster_or_everywhere(backend, estimator):
    X, truth = blobs(90, 4, 3)
    X[truth == 0, 2] = np.nan
    model = clone(estimator).fit(X)
    assert np.isfinite(model.cluster_centers_).all() and adjusted_rand_score(truth, model.labels_) == 1
    before, X[:, 2] = pickle.dumps(model), np.nan
    assert np.array_equal(model.predict(X), model.labels_)
    with pytest.raises(ValueError, match="Column 2 of X"):
        model.fit(X)
    with pytest.raises(ValueError, match="anything to compare"):
        model.fit(X * np.nan)
    X[5, 3] = np.inf
    with pytest.raises(ValueError, match="infinity, first at row 5, column 3"):
        model.fit(X)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e5)])
def test_units_and_offsets_change_no_label(backend, scale, offset):
    X = gapped(60, 6, 3, dtype=np.float32)[0]
    expected, found = (clone(ESTIMATORS[0]).fit(rows) for rows in (X, (X + offset) * np.float32(scale)))
    assert np.array_equal(found.labels_, expected.labels_)
    assert_close(found.inertia_, expected.inertia_ * scale**2, 1e-2)


@BOTH
def test_one_seed_gives_the_same_bits_on_one_thread_or_two(estimator):
    X, fits = gapped(40_000, 8, 3, dtype=np.float32)[0], []
    for threads in (1, 2):
        with threadpool_limits(threads):
            fits.append(clone(estimator).fit(X))
    assert np.array_equal(fits[0].cluster_centers_, fits[1].cluster_centers_)


@BOTH
def test_streamed_and_device_rows_give_the_same_bits(estimator):
    X = gapped(1_500, 8, 3)[0]
    estimator = clone(estimator).set_params(
        init=blobs(3, 8, 3)[0], metric="cosine", max_iter=2, backend="cuda"
    )
    with emulation():
        resident = clone(estimator).fit(to_device(X))
        labels = to_host(resident.labels_)
    with emulation(memory=X.nbytes) as small:
        streamed = clone(estimator).fit(X)
    assert small.peak < X.nbytes and np.array_equal(streamed.labels_, labels)
    assert np.array_equal(streamed.cluster_centers_, resident.cluster_centers_)


@pytest.mark.parametrize(
    "estimator", [KMeans(nan_policy="omit"), FuzzyCMeans(nan_policy="omit", metric="cosine")]
)
def test_a_search_follows_its_estimator(estimator):
    X, truth = gapped(400, 10, 4)
    X[7], truth[7] = np.nan, -1
    with pytest.warns(UserWarning, match=VOID) as caught:
        search = BestK(estimator, k_range=range(2, 7), random_state=0).fit(X)
    assert (search.best_k_, search.has_structure_, len(caught)) == (4, True, 1)
    assert adjusted_rand_score(truth, search.labels_) > 0.97
    assert_close(search.scores_["objective"][2], search.best_estimator_.objective_, 1e-3)
    with pytest.raises(ValueError, match="nan_policy"):
        BestK().fit(X)
    with pytest.raises(ValueError, match="at least 3 rows"), pytest.warns(UserWarning, match=VOID):
        BestK(estimator).fit(np.vstack([blobs(2, 10, 2)[0], X[7]]))


@pytest.mark.filterwarnings("ignore:The best k")
def test_a_search_runs_on_every_back_end(backend):
    X, search = gapped(70, 6, 3)[0], BestK(ESTIMATORS[0], k_range=[2, 3], random_state=0)
    assert search.fit(X).best_k_ == 3


@pytest.mark.filterwarnings("ignore:The best k")
def test_gaps_make_no_structure_in_one_cloud():
    found = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((500, (3, 8)[seed % 2]))
        X[:, 1:][rng.random((500, X.shape[1] - 1)) < 0.4] = np.nan
        found.append(BestK(ESTIMATORS[0], k_range=[3, 5, 90], random_state=seed).fit(X).has_structure_)
    assert sum(found) <= 1


def test_plots():
    X = gapped(120, 6, 3)[0]
    X[0] = np.nan
    with pytest.warns(UserWarning, match=VOID):
        model = clone(ESTIMATORS[1]).set_params(metric="correlation").fit(X)
    points = plot.clusters(X, model).collections[0].get_offsets()
    assert points.shape == (120, 2) and np.isfinite(points.data).all()
    lines = [path.vertices[:, 1] for path in plot.profiles(X, model).axes[0].collections[0].get_paths()]
    assert np.isnan(lines).sum() == np.isnan(X[model.labels_ == 0]).sum()
    assert len(plot.memberships(X, model).axes) > 3 and plot.center_paths(X, model).has_data()
    complete = plot.silhouette(blobs(120, 6, 3)[0], model).lines[-1].get_xdata()[0]
    assert_close(plot.silhouette(X, model).lines[-1].get_xdata()[0], complete, 0.15)
