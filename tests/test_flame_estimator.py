"""FLAME as users call it: merging, prediction, precomputed distances and hard inputs."""

import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles, make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

from gpuclust import FLAME
from gpuclust.backends.steps.neighbors import fingerprints
from tests.emulator import to_device, to_host
from tests.helpers import assert_close, assert_passes_estimator_checks, blobs


def grid_of_blobs(n, side, d=2, gap=9.0):
    rng = np.random.default_rng(0)
    y = rng.integers(side * side, size=n)
    X = rng.normal(size=(n, d))
    X[:, :2] += gap * np.column_stack(np.divmod(y, side))
    return X, y


def assert_same_fit(left, right, atol=2e-3):
    assert np.array_equal(left.support_indices_, right.support_indices_)
    assert_close(left.memberships_.toarray(), right.memberships_.toarray(), atol=atol)


@pytest.mark.parametrize(
    "options", [{}, {"n_clusters": None, "weights": "distance"}, {"metric": "manhattan"}]
)
def test_estimator_checks(options):
    assert_passes_estimator_checks(FLAME(**options))


def test_estimator_checks_with_precomputed_distances():
    assert_passes_estimator_checks(
        FLAME(metric="precomputed"),
        check_clustering="it passes rows, whatever the pairwise tag says",
    )


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "bsr"])
def test_what_the_inapplicable_checks_would_check(form):
    X, y = grid_of_blobs(120, 2, gap=12)
    graph = kneighbors_graph(X, 10, mode="distance")
    given = graph.tobsr((1, 1)) if form == "bsr" else graph.asformat(form)
    model = FLAME(4, metric="precomputed").fit(given)
    assert adjusted_rand_score(y, model.labels_) == 1
    assert model.predict_proba(given).shape == (120, 5)
    assert np.array_equal(model.predict(cdist(X, X)), model.labels_)


@pytest.mark.parametrize(
    ("X", "y"),
    [
        make_moons(2000, noise=0.07, random_state=0),
        make_circles(3000, noise=0.03, factor=0.5, random_state=0),
        grid_of_blobs(4000, 4, gap=7),
        grid_of_blobs(30_000, 3, gap=6.5),
        blobs(3000, 40, 12),
    ],
)
def test_auto_finds_the_clusters(X, y):
    model = FLAME().fit(X)
    assert model.n_clusters_ == y.max() + 1
    assert adjusted_rand_score(y, model.labels_) > 0.95


@pytest.mark.parametrize("d", [2, 8])
@pytest.mark.parametrize("draw", ["normal", "uniform"])
def test_auto_leaves_one_cloud_whole(draw, d):
    assert FLAME().fit(getattr(np.random.default_rng(0), draw)(size=(4000, d))).n_clusters_ == 1


@pytest.mark.parametrize("n_neighbors", [3, 10, 30])
def test_auto_with_stray_rows_and_any_n_neighbors(n_neighbors):
    X, y = make_moons(1500, noise=0.05, random_state=1)
    strays = np.random.default_rng(1).uniform([-1.8, -1.3], [2.8, 1.8], (30, 2))
    labels = FLAME(n_neighbors=n_neighbors).fit_predict(np.vstack([X, strays]))
    assert adjusted_rand_score(y, labels[:1500]) > 0.98


def test_auto_on_coarsely_rounded_rows():
    X, y = grid_of_blobs(20_000, 2, gap=7)
    assert adjusted_rand_score(y, FLAME().fit_predict((3 * X).round())) > 0.95


def test_separate_groups_merge_nearest_first(backend):
    y = np.arange(240) % 4
    X = np.random.default_rng(0).normal(size=(240, 2)) + np.array([0, 900, 60, 1000])[y, None]
    model = FLAME(4, outlier_threshold=None).fit(X)
    assert adjusted_rand_score(y, model.labels_) == 1
    assert adjusted_rand_score(np.array([0, 1, 0, 2])[y], model.cut(3)) == 1
    assert adjusted_rand_score(y % 2, model.cut(2)) == 1


def test_cut_equals_a_new_fit(backend):
    X = blobs(200, 2, 4)[0]
    model = FLAME().fit(X)
    assert np.array_equal(model.cut(model.n_clusters_), model.labels_)
    for n_clusters in (1, 3, 25, None):
        assert np.array_equal(model.cut(n_clusters), FLAME(n_clusters).fit_predict(X))
    for wrong in (0, 201, "many"):
        with pytest.raises(ValueError, match="n_clusters"):
            model.cut(wrong)


@pytest.mark.parametrize("weights", ["rank", "distance"])
def test_new_rows_take_their_neighbours_memberships(backend, weights):
    X = blobs(260, 3, 3, spread=3)[0]
    old, new = X[:200], X[200:]
    model = FLAME(None, n_neighbors=6, weights=weights).fit(old)
    table = cdist(new, old)
    nearest = np.argsort(table, axis=1)[:, :6]
    shares = 1 / np.sort(table, axis=1)[:, :6] if weights == "distance" else np.tile(range(6, 0, -1), (60, 1))
    expected = np.einsum("ik,ikc->ic", shares, model.memberships_.toarray()[nearest]) / shares.sum(1)[:, None]
    assert_close(model.predict_proba(new).toarray(), expected, atol=1e-12)
    assert np.array_equal(model.predict(new) % (model.n_clusters_ + 1), expected.argmax(axis=1))
    assert np.array_equal(model.predict(old), model.labels_)
    fitted = old.copy()
    old[:] = 0
    assert (model.predict_proba(fitted) != model.memberships_).nnz == 0


def test_outliers_and_members(backend):
    X = np.vstack([np.random.default_rng(0).random((200, 2)), [[9, 9]]])
    model = FLAME(3).fit(X)
    assert model.labels_[200] == -1
    assert 200 in model.outlier_indices_
    dense, lists = model.memberships_.toarray(), model.members(0.2, names=np.arange(201) + 1000)
    assert [sorted(rows - 1000) for rows in lists] == [list(np.flatnonzero(p > 0.2)) for p in dense.T[:3]]
    assert sum(map(len, lists)) > 201
    assert FLAME(3, outlier_threshold=None).fit(X).labels_.min() == 0


def test_copies_share_their_result_and_raise_the_density(backend):
    X = blobs(150, 2, 3)[0]
    source = np.concatenate([np.arange(150), np.full(40, 7), np.arange(0, 150, 3)])
    model = FLAME(None).fit(X[source])
    assert_close(model.density_[:150], FLAME(None).fit(X).density_ * np.bincount(source))
    assert np.array_equal(model.memberships_.toarray(), model.memberships_.toarray()[source])
    assert 7 in model.support_indices_
    assert model.support_indices_.max() < 150
    assert np.array_equal(model.predict(X[source]), model.labels_)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["cosine", "correlation"])
def test_multiples_are_copies_under_a_row_metric(backend, metric, dtype):
    X = blobs(40, 6, 2, spread=3)[0]
    stacked = np.vstack([X * factor for factor in np.linspace(1, 9, 13)]).astype(dtype)
    model = FLAME(None, metric=metric).fit(stacked)
    assert_close(model.density_[:40], 13 * FLAME(metric=metric).fit(X).density_, rtol=1e-3)
    assert np.array_equal(model.memberships_.toarray(), np.tile(model.memberships_[:40].toarray(), (13, 1)))


def test_signed_zeros_and_colliding_hashes(monkeypatch):
    X = np.array([[0.0, 1], [-0.0, 1], [5, 5], [5, 5], [5, 6], [9, 0]])
    expected = FLAME(None, n_neighbors=2).fit(X)
    assert expected.density_[0] == expected.density_[1] < np.inf
    monkeypatch.setitem(fingerprints.versions, "numpy", lambda block, out: out.fill(0))
    assert_close(FLAME(None, n_neighbors=2).fit(X).density_, expected.density_)


def test_points_on_a_grid(backend, size):
    side = size(14, 50)
    X = np.indices((side, side)).reshape(2, -1).T
    model = FLAME(2, outlier_threshold=None).fit(np.vstack([X, X + 2 * side]))
    assert np.isfinite(model.density_).all()
    assert adjusted_rand_score(np.repeat([0, 1], side**2), model.labels_) == 1
    assert_close(FLAME(None).fit(X).memberships_.sum(axis=1), 1)


def test_too_few_rows(backend):
    with pytest.warns(UserWarning, match="n_neighbors=10 .* using 4"):
        assert FLAME().fit(blobs(5, 2, 1)[0]).n_neighbors_ == 4
    with pytest.warns(ConvergenceWarning, match="All rows are equal"):
        model = FLAME().fit(np.ones((30, 2)))
    assert np.isfinite(model.density_).all()
    assert not model.labels_.any()
    assert model.predict([[3, 4]]) == 0


def test_more_clusters_than_supporting_objects(backend):
    X = blobs(100, 2, 2)[0]
    model = FLAME(12).fit(X)
    assert len(set(model.labels_) - {-1}) == model.n_clusters_ == 12
    assert len(FLAME(None, n_neighbors=model.n_neighbors_ + 1).fit(X).support_indices_) < 12
    with pytest.warns(ConvergenceWarning, match="found only .* n_clusters=90"):
        assert 12 < FLAME(90).fit(X).n_clusters_ < 90


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_units_and_offsets_change_nothing(backend, dtype):
    X = (blobs(200, 3, 4, spread=2)[0] * 1024).round() / 1024
    expected = FLAME().fit(X)
    for unit, offset in ((1e-30, 0), (1e30, 0), (1, 8000)):
        model = FLAME().fit((X * unit + offset).astype(dtype))
        assert_same_fit(model, expected)
        assert_close(model.density_ * unit, expected.density_, rtol=1e-4)


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_precomputed(backend, form):
    X = blobs(230, 3, 2, spread=5)[0]
    old, new = np.vstack([X[:200], X[:9]]), X[200:]
    given = cdist(old, old) if form == "dense" else kneighbors_graph(old, 25, mode="distance")
    model, expected = FLAME(4, metric="precomputed").fit(given), FLAME(4).fit(old)
    assert_same_fit(model, expected)
    assert_close(model.density_, expected.density_)
    to_old = cdist(new, old)
    if form == "sparse":
        to_old = type(given)(to_old * (to_old <= np.sort(to_old, axis=1)[:, [25]]))
    assert_close(model.predict_proba(to_old).toarray(), expected.predict_proba(new).toarray(), atol=2e-3)


def test_sparse_graph_in_parts_with_a_clump_of_copies():
    X, y = grid_of_blobs(200, 2, gap=50)
    graph = kneighbors_graph(np.vstack([X, np.full((20, 2), 500)]), 10, mode="distance")
    model = FLAME(5, metric="precomputed", outlier_threshold=None).fit(graph)
    assert adjusted_rand_score(np.append(y, np.full(20, 4)), model.labels_) == 1
    assert np.isfinite(model.density_).all()
    assert len(set(model.cut(2))) == 2


def test_precomputed_refusals():
    X = blobs(30, 2, 2)[0]
    table = cdist(X, X)
    for given, message in [
        (table[:, :20], "square"),
        (np.exp(-table), "1 - similarity"),
        (csr_array(np.exp(-table)), "1 - similarity"),
        (np.where(np.eye(30, k=3), np.nan, table), "NaN, first at row 0, column 3"),
        (np.where(np.eye(30, k=-2), -1, table), "Negative .* row 2, column 0"),
        (kneighbors_graph(X, 4, mode="distance"), "has 4 neighbours, but n_neighbors=10"),
        (kneighbors_graph(X, 10, mode="distance") * np.inf, "infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            FLAME(metric="precomputed").fit(given)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("n_clusters", value) for value in (0, 31, 2.0, "best")),
        ("n_neighbors", 0),
        ("outlier_threshold", np.nan),
        ("outlier_threshold", "strict"),
        ("metric", "hamming"),
        ("weights", "uniform"),
        ("tol", 0),
        ("backend", "tpu"),
    ],
)
def test_bad_parameters(name, value):
    with pytest.raises(ValueError, match=name):
        FLAME(**{name: value}).fit(blobs(30, 2, 2)[0])


def test_a_model_from_a_gpu_loads_without_one(cuda):
    X = blobs(150, 2, 3)[0]
    model = FLAME().fit(to_device(X))
    labels, stored = to_host(model.labels_), pickle.dumps(model)
    assert np.array_equal(to_host(model.predict(to_device(X))), labels)
    assert np.array_equal(to_host(model.cut("auto")), labels)
    words = [word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)]
    assert [word for word in words if word.startswith(("gpuclust", "cupy", "tests"))] == ["gpuclust.flame"]
    loaded = pickle.loads(stored)
    assert np.array_equal(loaded.predict(X), labels)
    assert np.array_equal(loaded.cut("auto"), labels)


def test_small_fits_do_not_import_numba():
    script = (
        "import sys, numpy, gpuclust; X = numpy.random.default_rng(0).random((4999, 12));"
        "gpuclust.FLAME().fit(X).predict(X); assert 'numba' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
