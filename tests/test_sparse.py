"""Sparse rows give what the dense array gives, on every back end, without being made dense."""

import inspect
import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import metrics as reference
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

import gpuclust
from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, metrics, plot
from tests.helpers import assert_close, blobs, topics

BOTH = pytest.mark.parametrize(
    "estimator", [KMeans(4, random_state=0), FuzzyCMeans(4, m=1.3, random_state=0)]
)
VOID = "cannot be compared"


def thinned(n, d, k, dtype=np.float64, seed=0):
    """Return blobs in which most values are zero."""
    X, labels = blobs(n, d, k, seed=seed, dtype=dtype)
    X[X < 3] = 0
    X[:, 0] += 0.5
    return X, labels


def assert_same_model(found, expected, tolerance):
    assert np.array_equal(found.labels_, expected.labels_)
    assert found.cluster_centers_.dtype == expected.cluster_centers_.dtype
    size = np.abs(expected.cluster_centers_).max()
    assert_close(found.cluster_centers_, expected.cluster_centers_, tolerance, tolerance * size)
    assert_close(found.objective_, expected.objective_, tolerance)


@BOTH
@pytest.mark.parametrize(("metric", "dtype"), [("euclidean", "f8"), ("cosine", "f4")])
def test_sparse_equals_dense(backend, estimator, metric, dtype):
    X, weights = thinned(150, 21, 4, dtype)[0], np.random.default_rng(0).integers(0, 3, 150)
    estimator, rows = clone(estimator).set_params(metric=metric), sparse.csr_array(X)
    found, tolerance = clone(estimator).fit(rows, sample_weight=weights), 1e-4 if dtype == "f4" else 1e-9
    with gpuclust.use_backend("numpy"):
        expected = clone(estimator).fit(X, sample_weight=weights)
    assert found.backend_ == backend
    assert_same_model(found, expected, tolerance)
    assert np.array_equal(found.predict(rows), found.labels_)
    assert np.array_equal(found.predict(X), found.labels_)
    for method in {"transform", "predict_proba", "score"} & set(dir(found)):
        assert_close(getattr(found, method)(rows), getattr(expected, method)(X), 10 * tolerance, tolerance)


@pytest.mark.parametrize("k", [1, 17, 70])
def test_lloyd_takes_the_same_steps_at_any_k(backend, k):
    X = thinned(160, 30, 8, np.float32)[0]
    model = KMeans(k, init=X[:k], max_iter=3)
    assert_same_model(clone(model).fit(sparse.csr_array(X)), model.set_params(backend="numpy").fit(X), 1e-5)


@pytest.mark.parametrize("init", ["random", "ward", "k-means++"])
def test_every_way_to_start(init):
    X = thinned(200, 12, 5)[0]
    model = KMeans(5, init=init, refine=False, n_init=3, max_samples=150, random_state=1)
    assert_same_model(clone(model).fit(sparse.csr_array(X)), model.fit(X), 1e-9)


def untidy(X):
    """Return CSR rows with unsorted, repeated and explicitly zero entries."""
    n, d = X.shape
    values, columns = np.c_[X / 4, X - X / 4][:, ::-1].ravel(), np.tile(np.arange(d)[::-1], 2 * n)
    return sparse.csr_array((values, columns, np.arange(n + 1) * 2 * d), X.shape)


def long_indices(X):
    rows = sparse.csr_array(X)
    rows.indices, rows.indptr = rows.indices.astype(np.int64), rows.indptr.astype(np.int64)
    return rows


FORMATS = [
    getattr(sparse, f"{name}_{kind}")
    for name in ("csc", "coo", "lil", "dok", "bsr")
    for kind in ("array", "matrix")
]


@pytest.mark.parametrize("holder", [*FORMATS, sparse.csr_matrix, untidy, long_indices])
def test_every_format_gives_the_same_and_is_left_as_it_was(holder):
    X = np.ceil(thinned(60, 9, 3)[0])
    rows, model = holder(X), KMeans(3, metric="cosine", random_state=0, backend="numba")
    before = [pickle.dumps(getattr(rows, name, None)) for name in ("data", "indices", "indptr")]
    assert_same_model(clone(model).fit(rows), model.fit(X), 1e-12)
    assert before == [pickle.dumps(getattr(rows, name, None)) for name in ("data", "indices", "indptr")]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.longdouble])
def test_counts_and_flags(dtype):
    X = thinned(60, 9, 3)[0].astype(dtype)
    assert_same_model(
        KMeans(3, random_state=0).fit(sparse.csr_array(X)), KMeans(3, random_state=0).fit(X), 1e-6
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_distances_keep_their_digits(backend, dtype):
    far = 1e4 if dtype == np.float32 else 1e9
    X = np.array([[far, 0, 0], [far, 1, 0], [far, 0, 1], [far, 0, 0], [0, 0, 0], [0, 0, 1e-3]], dtype)
    model = KMeans(2, init=X[[0, 4]]).fit(sparse.csr_array(X))
    assert_close(model.inertia_, 1.5 + 5e-7, 1e-7)
    assert_close(model.transform(sparse.csr_array(X)), cdist(X, model.cluster_centers_), 1e-6)
    assert not model.transform(sparse.csr_array(model.cluster_centers_)).diagonal().any()
    assert_close(metrics.pairwise_distances(sparse.csr_array(X)), cdist(X, X), 1e-6)


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e5)])
def test_units_and_offsets_change_no_label(backend, scale, offset):
    X, truth = thinned(60, 9, 3, np.float32)
    X[:, 1] += offset
    model = KMeans(3, random_state=0).fit(sparse.csr_array(X * np.float32(scale)))
    assert reference.adjusted_rand_score(truth, model.labels_) == 1
    assert_close(model.inertia_, metrics.sse(X.astype(float), truth, backend="numpy") * scale**2, 1e-3)


@BOTH
def test_empty_documents(backend, estimator):
    X = thinned(60, 9, 4)[0]
    X[[3, 59]] = 0
    rows, kept, cosine = sparse.csr_array(X), X.any(axis=1), clone(estimator).set_params(metric="cosine")
    assert clone(estimator).fit(rows).labels_.min() == 0
    with pytest.warns(UserWarning, match=f"2 of the 60 rows.*{VOID}") as caught:
        model = clone(cosine).fit(rows)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert (model.labels_[~kept] == -1).all()
    assert_close(model.cluster_centers_, cosine.fit(X[kept]).cluster_centers_, 1e-3, 1e-4)
    with pytest.warns(UserWarning, match=VOID):
        assert np.array_equal(model.predict(rows), model.labels_)
    if isinstance(model, FuzzyCMeans):
        assert (model.memberships_[~kept] == 0.25).all()
    with pytest.raises(ValueError, match="anything to compare"):
        model.fit(sparse.csr_array((9, 9)))


def test_a_matrix_without_entries_is_equal_rows(backend):
    with pytest.warns(ConvergenceWarning, match="distinct clusters"):
        model = KMeans(2, random_state=0).fit(sparse.csr_array((5, 3)))
    assert model.inertia_ == 0 and not model.cluster_centers_.any()


def test_faults_are_named_and_leave_the_model():
    X = thinned(30, 5, 2)[0]
    model = KMeans(2, random_state=0).fit(sparse.csr_array(X))
    before, damaged = pickle.dumps(model), sparse.csr_array(X)
    damaged.indices[-1] = 5
    for value, word in ((np.nan, "NaN"), (-np.inf, "infinity")):
        X[7, 3] = value
        with pytest.raises(ValueError, match=f"{word}, first at row 7, column 3"):
            model.fit(sparse.csc_array(X))
    for bad, words in (
        (damaged, "damaged"),
        (sparse.eye_array(5, dtype=complex), "Complex"),
        (sparse.coo_array(X[0]), "2D"),
    ):
        with pytest.raises(ValueError, match=words):
            model.fit(bad)
    assert pickle.dumps(model) == before
    with pytest.raises(ValueError, match=r"correlation.*sparse"):
        KMeans(2, metric="correlation").fit(sparse.eye_array(4))
    with pytest.raises(ValueError, match=r"omit.*sparse"):
        KMeans(2, nan_policy="omit").fit(sparse.eye_array(4) * np.nan)
    with pytest.raises(ValueError, match=r"approximate.*sparse"):
        metrics.nearest_neighbors(sparse.eye_array(4), 1, search="approximate")


def test_one_seed_gives_the_same_bits_on_one_thread_or_two():
    rows = topics(30_000, 3_000, 6, words=30)[0]
    fits = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            hard = KMeans(6, metric="cosine", effort=0.2, random_state=0).fit(rows)
            fits.append(FuzzyCMeans(6, m=1.05, init=hard.cluster_centers_, max_iter=2).fit(rows))
    assert np.array_equal(fits[0].memberships_, fits[1].memberships_)


@pytest.mark.filterwarnings("ignore:The best k")
@pytest.mark.parametrize(
    "backend_and_emulation", [("numpy", False)], ids=[""]
)  # compiling is slow when traced
@pytest.mark.parametrize("d", [50_000, pytest.param(1_000_000, marks=pytest.mark.large)])
def test_many_columns_take_memory_for_the_entries_and_the_centres_only(backend, d):
    rows, truth = topics(600, d, 3, words=80)
    plot.clusters(rows[:3], truth[:3])  # imports are slow while memory is traced
    tracemalloc.start()
    try:
        hard = KMeans(3, metric="cosine", random_state=0).fit(rows)
        search = BestK(hard, k_range=[2, 3], indices=["gap"], random_state=0).fit(rows)
        fuzzy = FuzzyCMeans(3, metric="cosine", random_state=0).fit(rows)
        neighbors = metrics.nearest_neighbors(rows, 3, metric="cosine")[1]
        plot.clusters(rows, hard)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50e6 + 500 * d  # the dense rows would take 2,400 d
    assert search.best_k_ == 3 and search.has_structure_
    assert min(reference.adjusted_rand_score(truth, model.labels_) for model in (hard, fuzzy)) > 0.95
    assert np.mean(truth[neighbors] == truth[:, None]) > 0.9


def test_empty_columns_change_no_result():
    rows = topics(900, 5_000, 4, words=40)[0]
    hashed = sparse.csr_array((rows.data, 100 * rows.indices, rows.indptr), (900, 500_000))
    model = KMeans(4, refine=False, n_init=2, tol=0, random_state=0)
    found, expected = clone(model).fit(hashed), model.fit(rows.toarray())
    assert np.array_equal(found.labels_, expected.labels_) and found.n_iter_ == expected.n_iter_
    assert_close(found.center_history_[..., ::100], expected.center_history_, 1e-6)
    assert np.count_nonzero(found.cluster_centers_) == np.count_nonzero(expected.cluster_centers_)


def test_every_index_equals_the_dense_one(backend):
    X, labels = thinned(70, 11, 3)
    labels[::9] = -1
    fuzzy = FuzzyCMeans(3, m=2, random_state=0, backend="numpy").fit(X)
    given = {"labels": labels, "memberships": fuzzy.memberships_, "centers": fuzzy.cluster_centers_}
    given |= {"ignore_label": -1, "m": 2.0}
    tried = 0
    for name in metrics.__all__:
        function = getattr(metrics, name)
        names = inspect.signature(function).parameters if callable(function) else ()
        if "X" in names and {"labels", "memberships"} & set(names):
            arguments, tried = {key: given[key] for key in given if key in names}, tried + 1
            found, expected = (
                function(sparse.csr_array(X), **arguments),
                function(X, **arguments, backend="numpy"),
            )
            assert_close(np.nan_to_num(found, nan=9), np.nan_to_num(expected, nan=9), 1e-9)
    assert tried > 15


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_pairs_agree_with_scikit_learn_with_empty_documents_and_copies(backend, metric):
    X, labels = thinned(50, 11, 3)
    X[[4, 20]], X[9] = 0, X[8]
    rows, table = sparse.csr_array(X), reference.pairwise_distances(X, metric=metric)
    assert_close(metrics.pairwise_distances(rows, metric=metric), table, 1e-7, 1e-6)
    expected = reference.silhouette_samples(X, labels, metric=metric)
    assert_close(metrics.silhouette_samples(rows, labels, metric=metric), expected, 1e-6, 1e-7)
    distances, found = metrics.nearest_neighbors(rows, 4, metric=metric)
    assert_close(distances, np.sort(table + np.diag(np.full(50, np.inf)))[:, :4], 1e-7, 1e-6)
    assert_close(distances, np.take_along_axis(table, found, 1), 1e-7, 1e-6)
    for queries in (X[5:12], rows[5:12]):
        assert_close(
            metrics.nearest_neighbors(rows, 3, queries, metric)[0], np.sort(table[5:12])[:, :3], 1e-7, 1e-6
        )


@pytest.mark.parametrize("estimator", [KMeans(metric="cosine"), FuzzyCMeans(m=1.5)])
@pytest.mark.filterwarnings("ignore:The best k")
def test_a_search_scores_as_on_the_dense_rows(backend, size, estimator):
    X = thinned(size(80, 300), 12, 3)[0]
    search = BestK(estimator, k_range=[2, 3], random_state=0)
    found, expected = clone(search).fit(sparse.csr_array(X)), search.set_params(backend="numpy").fit(X)
    assert (found.best_k_, found.has_structure_) == (3, True)
    for name, column in expected.scores_.items():
        assert_close(found.scores_[name], column, 1e-3)


def test_a_default_search_finds_the_topics_beside_empty_documents():
    rows, truth = topics(1_500, 5_000, 5, words=40)
    rows = sparse.vstack([rows, sparse.csr_array((7, 5_000), dtype=np.float32)])
    with pytest.warns(UserWarning, match=VOID):
        search = BestK(KMeans(metric="cosine"), random_state=0).fit(rows)
    assert (search.best_k_, search.has_structure_, search.n_samples_searched_) == (5, True, 1_500)
    assert reference.adjusted_rand_score(np.r_[truth, [-1] * 7], search.labels_) > 0.95


@pytest.mark.parametrize("d", [40, 15_000])
def test_plots(d):
    rows, truth = topics(300, d, 3, words=30)
    rows = sparse.vstack([rows, sparse.csr_array((1, d), dtype=np.float32)])
    with pytest.warns(UserWarning, match=VOID):
        model = FuzzyCMeans(3, m=1.05, metric="cosine", random_state=0).fit(rows)
    points = plot.clusters(rows, model).collections[0].get_offsets()
    unit = normalize(rows).toarray()
    spread = np.linalg.svd(unit - unit.mean(axis=0), compute_uv=False)[:2]
    assert_close(np.linalg.norm(points, axis=0), spread, 0.01)
    assert len(plot.clusters(rows, np.r_[truth, 0], features=[0, 1]).collections[0].get_offsets()) == 301
    assert len(plot.memberships(rows, model).axes) > 4
    assert len(plot.profiles(rows, model, clusters=0).axes[0].collections[0].get_paths()[0].vertices) == d
    assert plot.center_paths(rows, model).has_data()
    expected = reference.silhouette_score(rows[:-1], model.labels_[:-1], metric="cosine")
    assert_close(plot.silhouette(rows, model).lines[-1].get_xdata()[0], expected, 1e-4)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_flame_equals_dense(backend, metric):
    X = thinned(90, 21, 3)[0]
    X[50:55] = X[0]
    found, expected = (
        FLAME(metric=metric).fit(sparse.csr_array(X)),
        FLAME(metric=metric, backend="numpy").fit(X),
    )
    assert found.backend_ == backend and np.array_equal(found.labels_, expected.labels_)
    assert_close(found.density_, expected.density_, 1e-9)
    assert np.array_equal(found.support_indices_, expected.support_indices_)
    for model, rows in ((found, X), (found, sparse.coo_array(X)), (expected, sparse.csr_array(X))):
        assert np.array_equal(model.predict(rows), found.labels_)


def test_flame_sets_empty_documents_aside(backend):
    X = thinned(90, 21, 3)[0]
    X[[0, 40]] = 0
    rows, kept = sparse.csr_array(X), np.flatnonzero(X.any(axis=1))
    with pytest.warns(UserWarning, match=f"2 of the 90 rows.*{VOID}"):
        model = pickle.loads(pickle.dumps(FLAME(metric="cosine").fit(rows)))
    without = FLAME(metric="cosine").fit(rows[kept])
    assert np.array_equal(model.labels_[kept], without.labels_) and {0, 40} <= set(model.outlier_indices_)
    assert np.array_equal(model.support_indices_, kept[without.support_indices_])
    assert (model.labels_[[0, 40]] == -1).all() and (model.memberships_.toarray()[[0, 40], -1] == 1).all()
    assert np.array_equal(model.cut("auto"), model.labels_)
    with pytest.warns(UserWarning, match=VOID):
        assert_close(model.predict_proba(rows).toarray(), model.memberships_.toarray(), 1e-6)
    assert plot.flame_structure(rows, model).has_data()
