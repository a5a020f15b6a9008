"""k-means within size limits, against SciPy's exact solver of assignments."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.metrics.pairwise import nan_euclidean_distances

from gpuclust import BestK, KMeans, fit_many, use_backend
from gpuclust.algorithms.kmeans.priced import Assignment
from gpuclust.algorithms.kmeans.transport import SizeLimits
from gpuclust.backends.arrays import place_of, to_host
from gpuclust.backends.steps.borders import CHOICES, Market, border_rows
from gpuclust.inputs.opening import open_data
from gpuclust.inputs.tables import read_dense
from tests.emulator import to_device
from tests.helpers import assert_close


def uneven(n, d=3, k=4, seed=0, dtype=np.float64):
    """Return blobs whose sizes differ by a factor of up to k²."""
    rng = np.random.default_rng(seed)
    shares = np.arange(1.0, k + 1) ** 2
    labels = rng.choice(k, n, p=shares / shares.sum())
    return (rng.uniform(-6, 6, (k, d))[labels] + rng.standard_normal((n, d))).astype(dtype)


def least_cost(costs, least, most):
    """Give each cluster `most` seats, and add rows that sit for free in any but the first `least`."""
    n, k = costs.shape
    most = min(most, n - (k - 1) * least)
    spare = np.tile(np.where(np.arange(most) < least, np.inf, 0), (k * most - n, k))
    table = np.vstack([costs.repeat(most, axis=1), spare])
    return table[linear_sum_assignment(table)].sum()


def assert_within_limits(model, labels=None):
    labels = to_host(model.labels_) if labels is None else labels
    sizes = np.bincount(labels, minlength=model.n_clusters)
    assert labels.dtype == np.int32
    assert (model.size_min or 1) <= sizes.min() <= sizes.max() <= (model.size_max or len(labels))


def assert_cheapest(model, X, weights=None, squares=None, rounding=1e-9):
    """Check the limits, `inertia_`, and that no other labels are cheaper for the model's centres."""
    labels = to_host(model.labels_)
    costs = cdist(X, model.cluster_centers_, "sqeuclidean") if squares is None else squares
    costs = (costs if weights is None else costs * weights[:, None])[labels >= 0]
    labels = labels[labels >= 0]
    assert_within_limits(model, labels)
    cost = costs[np.arange(len(labels)), labels].sum()
    assert_close(model.inertia_, cost, rounding)
    assert_close(cost, least_cost(costs, model.size_min or 1, model.size_max or len(X)), model.tol + rounding)


def opened(X, backend, weights=None):
    return open_data(read_dense(X, "X"), sample_weight=weights, backend=backend, metric="euclidean")


@pytest.mark.parametrize(("d", "k", "dtype"), [(2, 3, "float32"), (7, 41, "float64"), (20, 9, "float32")])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_pass_lists_the_rows_within_the_margin(backend, d, k, dtype, weighted):
    rng = np.random.default_rng(d)
    X, centers = (rng.standard_normal((n, d)).astype(dtype) for n in (333, k))
    data = opened(X, backend, rng.uniform(0, 1, len(X)) if weighted else None)
    costs = cdist(X, centers, "sqeuclidean") * data.weights_of(np.arange(len(X)))[:, None]
    prices, margin = rng.uniform(-1, 1, k), 0.5
    scores, rows = costs + prices, np.arange(len(X))
    labels = np.where(rows % 5, scores.argmin(axis=1), rows % k).astype(np.int32)
    border = data.run(border_rows, labels, Market(centers, prices, margin, 2))

    expected = []
    for row, own in enumerate(labels):
        close = [j for j in scores[row].argsort() if j != own and scores[row, j] < scores[row, own] + margin]
        by_turn = [j for j in close if j == (row + 2) % k]
        expected += [(row, j) for j in [own, *close[: CHOICES - 2], *by_turn] if close]
    assert list(zip(border.row, border.cluster, strict=True)) == expected
    assert 20 < len(set(border.row)) < len(X)
    assert_close(border.cost, costs[border.row, border.cluster], 1e-5)
    assert_close(border.costs.cost, np.bincount(labels, costs[rows, labels], k), 1e-5)
    assert_close(border.costs.weight, np.bincount(labels, data.weights, k))


def hard_problem(seed):
    """Return rows, centres, weights and limits: of all scales, with ties, far groups and idle centres."""
    rng = np.random.default_rng(seed)
    k = int(rng.integers(2, 14))
    n, d = k * int(rng.integers(1, 9)) + int(rng.integers(k)) * (seed % 2), int(rng.integers(1, 4))
    points = [
        lambda size: rng.standard_normal((size, d)),
        lambda size: rng.integers(3, size=(size, d)).astype(float),
        lambda size: rng.standard_normal((size, d)) + 1e4 * rng.integers(2, size=(size, 1)),
        lambda size: rng.standard_cauchy((size, d)),
        lambda size: np.ones((size, d)),
    ][seed % 5]
    X, centers = points(n), points(k)
    weights = [None, rng.integers(3, size=n) + (np.arange(n) == 0.0), rng.lognormal(0, 3, n)][seed % 3]
    least = int(rng.choice([1, n // k, rng.integers(1, n // k + 1)]))
    most = int(rng.choice([n, -(-n // k), -(-n // k) + 1]))
    return X, centers, weights, SizeLimits(least, most, n)


@pytest.mark.parametrize("seeds", [150, pytest.param(6000, marks=pytest.mark.large)])
@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_any_centres_get_the_cheapest_assignment(backend, seeds):
    for seed in range(seeds):
        X, centers, weights, limits = hard_problem(seed)
        data = opened(X, backend, weights)
        centers, rows = data.space.centers_to_working(centers), np.arange(len(X))
        costs = cdist(data.take(rows), centers, "sqeuclidean") * data.weights_of(rows)[:, None]
        state = Assignment.around(data, limits, centers)
        state.settle(centers, 0)
        assert limits.hold_for(np.bincount(state.labels, minlength=len(centers))), seed
        assert_close(costs[rows, state.labels].sum(), least_cost(costs, limits.least, limits.most), 1e-11)


@pytest.mark.parametrize(
    ("n", "least", "most"), [(120, 30, 30), (122, 30, 31), (120, 25, None), (120, None, 35), (120, 20, 40)]
)
@pytest.mark.parametrize(("dtype", "tol", "rounding"), [("float64", 0, 1e-9), ("float32", 1e-4, 1e-5)])
def test_a_fit_ends_on_the_cheapest_labels(backend, n, least, most, dtype, tol, rounding):
    X = uneven(n, dtype=dtype)
    model = KMeans(4, size_min=least, size_max=most, tol=tol, random_state=0).fit(X)
    assert_cheapest(model, X, rounding=rounding)
    nearest = cdist(X, model.cluster_centers_).argmin(axis=1)
    assert np.array_equal(model.predict(X), nearest) and not np.array_equal(model.labels_, nearest)
    assert (np.diff(model.cluster_centers_[:, 0]) > 0).all()
    if not tol:
        assert_close(model.cluster_centers_, [X[model.labels_ == j].mean(axis=0) for j in range(4)])
        assert model.n_iter_ < 50


@pytest.mark.parametrize(("n", "k"), [(60, 30), (12, 12), (9, 1)])
def test_pairs_single_rows_and_one_cluster(backend, n, k):
    X = uneven(n)
    assert_cheapest(KMeans(k, size_min=n // k, size_max=n // k, refine=False, random_state=0).fit(X), X)


@pytest.mark.parametrize("distinct", [1, 2, 7, 40])
def test_duplicate_rows_are_shared_out(backend, distinct):
    X = uneven(distinct)[np.random.default_rng(0).zipf(1.5, 120) % distinct]
    model = KMeans(6, size_min=20, size_max=20, random_state=0).fit(X)
    assert_within_limits(model)
    costs = cdist(X, model.cluster_centers_, "sqeuclidean")
    assert_close(costs[np.arange(120), model.labels_].sum(), least_cost(costs, 20, 20), model.tol, 1e-20)


def test_many_equal_rows_find_many_clusters():
    model = KMeans(200, size_max=50, backend="numpy").fit(np.ones((10_000, 2)))
    assert_within_limits(model)
    assert model.inertia_ == 0


@pytest.mark.parametrize("options", [{}, {"refine": False, "n_init": 3}, {"max_samples": 100}])
def test_limits_that_do_not_bind_change_no_bit(backend, options):
    X = uneven(200)
    free = KMeans(4, random_state=0, **options).fit(X)
    limited = clone(free).set_params(size_min=0, size_max=10**12).fit(X)
    for name in ("cluster_centers_", "labels_", "inertia_", "n_iter_", "center_history_"):
        assert np.array_equal(getattr(limited, name), getattr(free, name))


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
def test_row_metrics(backend, metric):
    X = uneven(120, 5)
    model = KMeans(4, size_max=31, metric=metric, random_state=0).fit(X)
    if metric == "cosine":
        rows = X / np.linalg.norm(X, axis=1, keepdims=True)
        assert_close(np.linalg.norm(model.cluster_centers_, axis=1), 1)
    else:
        rows = (X - X.mean(axis=1, keepdims=True)) / X.std(axis=1, ddof=1, keepdims=True)
    assert_cheapest(model, rows)


def first_rows(X, k, random_state):
    return X[random_state.choice(len(X), k, replace=False)]


@pytest.mark.parametrize("init", ["k-means++", "random", "ward", first_rows, uneven(4, seed=1)])
@pytest.mark.parametrize("refine", [False, True])
def test_every_start(backend, init, refine):
    X, n_init = uneven(100), 1 if isinstance(init, np.ndarray) else 2
    model = KMeans(4, size_min=24, size_max=26, init=init, n_init=n_init, refine=refine, random_state=0)
    assert_cheapest(model.fit(X), X)


@pytest.mark.parametrize("steps", [1, 3])
def test_given_centres_take_the_steps_of_the_plain_algorithm(backend, steps):
    X, start = uneven(80), uneven(4, seed=1)
    model = KMeans(4, size_min=20, init=start, max_iter=steps, tol=0).fit(X)
    assert model.n_iter_ == steps and len(model.center_history_) == steps + 1
    assert_close(model.center_history_[0], start)
    assert_cheapest(model, X)
    costs = [least_cost(cdist(X, centers, "sqeuclidean"), 20, 20) for centers in model.center_history_]
    assert (np.diff(costs) <= 0).all()


@pytest.mark.parametrize("refine", [False, True])
def test_starts_are_ranked_within_the_limits(refine):
    ratios = []
    for seed in range(4):
        X, model = uneven(240, 4, 12, seed), KMeans(12, size_max=20, refine=refine, random_state=seed)
        ratios.append(
            clone(model).set_params(n_init=5).fit(X).inertia_ / model.set_params(n_init=1).fit(X).inertia_
        )
    assert np.mean(ratios) < 0.995


@pytest.mark.parametrize(("least", "most"), [(50, 50), (45, None), (None, 95)])
def test_the_limits_count_all_rows_when_a_sample_trains(backend, least, most):
    X = uneven(200)
    assert_cheapest(KMeans(4, size_min=least, size_max=most, max_samples=30, random_state=0).fit(X), X)


@pytest.mark.parametrize("max_samples", [None, 40])
def test_weights_scale_costs_and_the_limits_count_rows(backend, max_samples):
    X, weights = uneven(120), np.random.default_rng(0).choice([0, 0.5, 3, 1000], 120)
    model = KMeans(4, size_min=28, size_max=32, tol=0, max_samples=max_samples, random_state=0)
    assert_cheapest(model.fit(X, sample_weight=weights), X, weights)
    if max_samples is None:
        means = [np.average(X, 0, weights * (model.labels_ == j)) for j in range(4)]
        assert_close(model.cluster_centers_, means)


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e4)])
def test_units_and_offsets(backend, scale, offset):
    X = (uneven(80) * scale + offset).astype(np.float32)
    assert_cheapest(KMeans(4, size_min=20, random_state=0).fit(X), X.astype(float), rounding=1e-5)


def test_tight_groups_far_apart_are_cut_well_inside(backend):
    rng = np.random.default_rng(0)
    X = np.concatenate([rng.random((90, 1)), 1e6 + rng.random((30, 1))])
    model = KMeans(4, size_min=30, tol=0, random_state=0).fit(X)
    assert np.array_equal(model.labels_[X[:, 0].argsort()], np.arange(4).repeat(30))


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("options", [{}, {"n_init": 2}, {"size_min": None, "size_max": 1500}])
def test_a_search_on_a_sample_ends_with_no_cheaper_exchange(backend, options):
    X = uneven(8000, 2, 8)
    model = KMeans(8, **{"size_min": 1000, "tol": 1e-9} | options, backend=backend, random_state=0).fit(X)
    assert_within_limits(model)
    # Labels are the cheapest if no cycle of moves saves anything. Node 8 links clusters that have room.
    squares, sizes = cdist(X, model.cluster_centers_, "sqeuclidean"), np.bincount(model.labels_)
    moves = np.zeros((9, 9))
    moves[:8, :8] = [(squares - squares[:, [j]])[model.labels_ == j].min(axis=0) for j in range(8)]
    moves[:8, 8] = np.where(sizes < (model.size_max or len(X)), 0, np.inf)
    moves[8, :8] = np.where(sizes > (model.size_min or 1), 0, np.inf)
    for via in range(9):
        moves = np.minimum(moves, moves[:, [via]] + moves[via])
    assert moves.diagonal().min() >= -1e-9 * model.inertia_


def test_threads_change_no_bit(monkeypatch):
    X, fits = uneven(40_000, 8, 10, dtype=np.float32), []
    for threads in "12":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        fits.append(KMeans(10, size_max=5000, backend="numba", random_state=0).fit(X))
    assert np.array_equal(fits[0].labels_, fits[1].labels_) and fits[0].inertia_ == fits[1].inertia_


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_no_table_of_all_distances_is_held(backend):
    X = np.random.default_rng(0).random((20_000, 8), np.float32)
    model = KMeans(1000, size_max=24, max_iter=2, effort=0.1, backend=backend, random_state=0)
    clone(model).set_params(n_clusters=25).fit(X[:600])  # compiles
    tracemalloc.start()
    model.fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_within_limits(model)
    assert peak < 20_000 * 1000 * 4 / 2


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_rows(backend, metric):
    X = np.maximum(uneven(100, 8), 0) + np.eye(100, 8, -92)
    X[:, 0] += ~X.any(axis=1)
    model = KMeans(4, size_min=25, metric=metric, random_state=0).fit(csr_array(X))
    assert_cheapest(model, X / (np.linalg.norm(X, axis=1, keepdims=True) if metric == "cosine" else 1))


def with_gaps(n):
    X = uneven(n, 4)
    X[:, 1:][np.random.default_rng(0).random((n, 3)) < 0.2] = np.nan
    X[[3, 50]] = np.nan
    return X


@pytest.mark.filterwarnings("ignore:2 of the 10")
def test_rows_with_nothing_to_compare_do_not_count(backend):
    X, model = with_gaps(102), KMeans(4, size_max=25, nan_policy="omit", random_state=0)
    assert np.array_equal(np.flatnonzero(model.fit_predict(X) < 0), [3, 50])
    assert_cheapest(model, X, squares=nan_euclidean_distances(X, model.cluster_centers_, squared=True))
    with pytest.raises(ValueError, match="only 99 rows with something to compare"):
        model.set_params(size_min=25).fit(X[:101])


@pytest.mark.filterwarnings("ignore:2 of the 102 rows")
@pytest.mark.parametrize("gapped", [False, True])
def test_dask_arrays(gapped):
    da = pytest.importorskip("dask.array")
    X, weights = with_gaps(102) if gapped else uneven(100), np.linspace(1, 2, 100 + 2 * gapped)
    model = KMeans(4, size_max=25, nan_policy="omit", random_state=0)
    with use_backend("numpy"):
        model.fit(da.from_array(X, chunks=(40, -1)), sample_weight=weights)
    assert model.labels_.chunks == ((40, 40, len(X) - 80),)
    assert_cheapest(model, X, weights, nan_euclidean_distances(X, model.cluster_centers_, squared=True))


@pytest.mark.parametrize("backend", ["cuda", "numpy"])
def test_device_rows_get_device_labels(cuda, backend):
    X = uneven(100)
    model = KMeans(4, size_min=25, backend=backend, random_state=0).fit(to_device(X))
    assert place_of(model.labels_) == "device"
    assert_cheapest(model, X)


def test_the_gpu_takes_rows_in_slices_with_the_same_bits(cuda, monkeypatch):
    X, weights = uneven(700, dtype=np.float32), np.linspace(1, 2, 700)
    model = KMeans(4, size_min=175, max_iter=2, refine=False, backend="cuda", random_state=0)
    whole = clone(model).fit(X, sample_weight=weights)
    monkeypatch.setattr("gpuclust.backends.cuda.borders._SCRATCH_BYTES", 30_000)
    assert np.array_equal(model.fit_predict(X, sample_weight=weights), whole.labels_)
    assert model.inertia_ == whole.inertia_


def test_a_pickle_keeps_the_limits_and_the_labels():
    X = uneven(100)
    model = KMeans(4, size_min=20, size_max=30, random_state=0).fit(X)
    again = pickle.loads(pickle.dumps(model))
    assert again.get_params() == model.get_params() and np.array_equal(again.labels_, model.labels_)
    assert np.array_equal(again.predict(X), model.predict(X))
    assert np.array_equal(again.fit(X).labels_, model.labels_)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size_min": 26}, "n_clusters=4 times size_min=26 is 104, but X has only 101 rows.*at most 25"),
        ({"size_max": 25}, "n_clusters=4 times size_max=25 is only 100, but X has 101 rows.*at least 26"),
        ({"size_min": 30, "size_max": 20}, "size_min=30 is greater than size_max=20"),
        ({"size_min": -1}, "size_min must be an integer"),
        ({"size_min": 0.2}, "size_min must be an integer"),
        ({"size_max": 0}, "size_max must be an integer"),
        ({"size_max": True}, "size_max must be an integer"),
    ],
)
def test_impossible_limits_are_refused_before_a_row_is_read(options, message):
    with pytest.raises(ValueError, match=message):
        KMeans(4, **options).fit(np.full((101, 2), np.inf))


def test_what_cannot_obey_limits_says_so():
    X, model = uneven(100), KMeans(4, size_max=30)
    with pytest.raises(ValueError, match="partial_fit cannot be combined with size_min or size_max"):
        model.partial_fit(X)
    with pytest.raises(ValueError, match="BestK cannot be combined with size_min or size_max"):
        BestK(model).fit(X)
    with pytest.raises(ValueError, match="Table 1: n_clusters=4 times size_max=30"):
        fit_many(model, [X, uneven(121)])


@pytest.mark.parametrize("seeds", [40, pytest.param(3000, marks=pytest.mark.large)])
@pytest.mark.parametrize("exact_steps", [False, True])
def test_fits_of_hard_rows_end_on_the_cheapest_labels(seeds, exact_steps, monkeypatch):
    if not exact_steps:  # as on larger data
        monkeypatch.setattr("gpuclust.algorithms.kmeans.priced._FEW_ROWS", 0)
    for seed in range(seeds):
        X, centers, weights, (least, most, _) = hard_problem(seed)
        options = {"tol": [0, 1e-4][seed // 30 % 2], "n_init": 1, "refine": seed % 7 < 3, "backend": "numpy"}
        model = KMeans(len(centers), size_min=least, size_max=most, random_state=seed, **options)
        assert_within_limits(model.fit(X, sample_weight=weights))
        costs = cdist(X, model.cluster_centers_, "sqeuclidean") * (1 if weights is None else weights[:, None])
        cost = costs[np.arange(len(X)), model.labels_].sum()
        assert_close(cost, least_cost(costs, least, most), model.tol + 1e-9, 1e-20)
        assert model.n_iter_ < model.max_iter, seed


def test_few_rows_of_positive_weight_among_many():
    X, weights = uneven(2000), np.zeros(2000)
    weights[:8] = 1
    model = KMeans(4, size_min=500, n_init=2, backend="numpy", random_state=0).fit(X, sample_weight=weights)
    assert_within_limits(model)
    assert np.array_equal(model.labels_[:8], model.predict(X[:8]))
