"""Each back end's centre steps against plain float64 formulas."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpuclust import KMeans
from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.backends.dense import Block, read_only
from gpuclust.backends.numba.bounds import Bounds
from gpuclust.backends.numba.byte_screen import screen_bytes
from gpuclust.backends.numba.filtering import Filter
from gpuclust.backends.numba.integer_screen import MOST_FEATURES, WIDTH, RoundedRows
from gpuclust.backends.numba.labelling import Labeller, Route, own_squares, search
from gpuclust.backends.numba.lloyd import LloydRun
from gpuclust.backends.numba.margins import Margins
from gpuclust.backends.steps.centers import (
    assign,
    center_sums,
    cluster_costs,
    farthest_rows,
    label_rows,
    nearest,
)
from gpuclust.backends.steps.fuzzy import fuzzy_memberships, fuzzy_sums
from gpuclust.backends.steps.runs import Stopping, start_lloyd
from gpuclust.backends.steps.scan import scan
from gpuclust.backends.steps.seeding import draw_rows, draw_sample, seed_plus_plus
from gpuclust.inputs.opening import open_data
from tests.helpers import assert_close, blobs

SHAPES = [(70, 1, 1), (301, 2, 7), (257, 3, 40), (130, 9, 5), (150, 33, 35), (67, 130, 3)]


@pytest.fixture(params=[(shape, dtype) for shape in SHAPES for dtype in ("float32", "float64")], ids=str)
def case(request, backend):
    (n, d, k), dtype = request.param
    X, _ = blobs(n, d, 4, spread=3, dtype=dtype)
    rng = np.random.default_rng(1)
    weights = rng.integers(0, 4, n).astype(float) if d % 2 else None
    data = open_data(X, backend=backend, sample_weight=weights)
    centers = X[rng.choice(n, k, replace=False)]
    rtol = 2e-5 if dtype == "float32" else 1e-11
    return (
        data,
        X.astype(float),
        np.ones(n) if weights is None else weights,
        centers,
        cdist(X, centers, "sqeuclidean"),
        rtol,
    )


def test_assignment_and_sums(case):
    data, X, w, centers, squares, rtol = case
    k, labels, ordered = len(centers), squares.argmin(axis=1), np.sort(squares, axis=1)
    found, costs = data.run(assign, centers)
    assert np.array_equal(found, labels)
    assert np.array_equal(data.run(label_rows, centers), labels)
    assert_close(costs.cost, np.bincount(labels, w * ordered[:, 0], k), rtol)
    batch = np.stack([centers[::-1], centers])
    sums = data.run(center_sums, batch)
    assert_close(sums.weight[1], np.bincount(labels, w, k))
    assert_close(sums.total[0, ::-1], (np.eye(k)[labels].T * w) @ X, 1e-12, 1e-10)
    assert_close(data.run(cluster_costs, batch).cost[0, ::-1], costs.cost, rtol)
    assert np.array_equal(data.run(farthest_rows, centers, 3).index, np.argsort(-ordered[:, 0] * (w > 0))[:3])


@pytest.mark.parametrize("m", [2.0, 1.3])
def test_fuzzy_step(case, m):
    data, X, w, centers, squares, rtol = case
    u = np.maximum(squares, 1e-60) ** (-1 / (m - 1))
    u /= u.sum(axis=1, keepdims=True)
    assert_close(data.run(fuzzy_memberships, centers, m), u, 4 * rtol, 1e-30)
    sums, pull = data.run(fuzzy_sums, centers[None], m), u**m * w[:, None]
    assert_close(sums.weight[0], pull.sum(axis=0), 4 * rtol)
    assert_close(
        sums.total[0] / sums.weight[0, :, None], pull.T @ X / pull.sum(axis=0)[:, None], atol=20 * rtol
    )
    assert_close(sums.objective[0], (pull * squares).sum(), rtol)


def test_plus_plus_follows_its_definition(case):
    data, X, w, _, _, _ = case
    draws = np.random.default_rng(2).random((2, 6, 3))
    for found, steps in zip(data.run(seed_plus_plus, draws), draws, strict=True):
        costs, expected = w, []
        for step, uniforms in enumerate(steps):
            trials = np.searchsorted(
                np.cumsum(costs), uniforms[: 3 if step else 1] * costs.sum(), side="right"
            )
            after = np.minimum(cdist(X[trials], X, "sqeuclidean") * w, costs if step else np.inf)
            best = after.sum(axis=1).argmin()
            costs = after[best]
            expected.append(trials[best])
        assert found.tolist() == expected


def test_importance_sample_is_unbiased_and_keeps_far_rows(backend):
    X = np.random.default_rng(0).standard_normal((4000, 2))
    X[1234] = 1000
    drawn = open_data(X, backend=backend).run(draw_rows, np.zeros((1, 2)), 1e-3, np.array([0.2]), 7)
    assert drawn.weight[drawn.index == 1234].tolist() == [1.0]
    assert_close(drawn.weight.sum(), 4000, 0.1)
    reference = open_data(X, backend="numpy").run(draw_rows, np.zeros((1, 2)), 1e-3, np.array([0.2]), 7)
    assert np.array_equal(drawn.index, reference.index)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", [Bounds, Margins])
@pytest.mark.parametrize(
    ("n", "d", "k", "grid"),
    [(9001, 40, 70, False), (30011, 90, 7, False), (30011, 2, 700, False), (20000, 5, 150, True)],
)
def test_distance_bounds_change_no_label(n, d, k, grid, kind, dtype, monkeypatch):
    monkeypatch.setattr(Filter, "saving", staticmethod(lambda *_: 0.0))
    monkeypatch.setattr("gpuclust.backends.numba.lloyd.margins_suffice", lambda *_: kind is Margins)
    X, _ = blobs(n, d, 12, spread=2, dtype=dtype)
    X = np.round(X / 3) if grid else X  # a grid is full of exact ties
    data, start = open_data(X, backend="numba"), np.unique(X, axis=0)[::3][:k].copy()
    run = LloydRun(data, start[None], Stopping(12, 0.0))
    assert isinstance(run.clusters[0].bounds, kind)
    centers = start
    for _ in range(8):
        sums = run.accumulate(centers[None], np.array([0]))
        assert np.array_equal(run.clusters[0].labels, data.run(label_rows, centers))
        assert_close(sums.total, data.run(center_sums, centers[None]).total, 1e-11, 1e-9)
        centers = (sums.total[0] / np.maximum(sums.weight[0], 1)[:, None]).astype(dtype)
        centers = np.round(centers) if grid else centers
    order = np.random.default_rng(0).permutation(k)
    labels, costs = run.finish(0, centers[order], order)
    expected, expected_costs = data.run(assign, centers[order])
    assert np.array_equal(labels, expected)
    assert_close(costs.cost, expected_costs.cost, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [1, 2, 3, 5])
@pytest.mark.parametrize("shape", ["uniform", "grid", "sorted", "heavy tails", "far apart"])
def test_filtering_changes_no_label(shape, d, dtype):
    rng = np.random.default_rng(d)
    X = {
        "uniform": lambda: rng.random((20_011, d)),
        "grid": lambda: rng.integers(0, 9, (20_011, d)),
        "sorted": lambda: np.sort(rng.random((20_011, d)), axis=0),
        "heavy tails": lambda: rng.standard_cauchy((20_011, d)) ** 2,
        "far apart": lambda: rng.random((20_011, d)) + 1e6 * rng.integers(0, 3, (20_011, 1)),
    }[shape]().astype(dtype)
    data = open_data(X, backend="numba")
    blocks, centers = data.kept(Filter), data.take(rng.choice(len(X), 203))
    assert blocks.is_ready(data, saving=1e9)
    assert np.array_equal(np.sort(blocks.names), np.arange(len(X)))
    assert np.array_equal(blocks.labels(centers), data.run(label_rows, centers))


def test_a_filtered_fit_is_that_of_a_full_search(monkeypatch):
    X = blobs(40_000, 2, 30, spread=2)[0]
    monkeypatch.setitem(start_lloyd.versions, "numba", LloydRun)  # small data would go to a team

    def fit():
        return KMeans(
            300, init="random", n_init=2, refine=False, max_iter=9, random_state=0, backend="numba"
        ).fit(X)

    assert Filter.saving(open_data(X, backend="numba"), 300) > 50
    filtered = fit()
    monkeypatch.setattr(Filter, "saving", staticmethod(lambda *_: 0.0))
    full = fit()
    assert np.array_equal(filtered.cluster_centers_, full.cluster_centers_)
    assert np.array_equal(filtered.labels_, full.labels_)
    assert_close(filtered.inertia_, full.inertia_)


def test_running_sums_survive_a_huge_row_passing_through(backend):
    X = np.append(np.random.default_rng(0).random(400) * 1e-3, [1e13, 1.3e13, 1.4e13])[:, None]
    run = lloyd(open_data(X, backend=backend), np.array([[[0.9e13], [1.2e13]]]), Stopping(50, 0.0))
    assert_close(run.centers[0, :, 0], [X[:400].mean(), X[400:].mean()], 1e-12)


@pytest.mark.skipif(not MOST_FEATURES, reason="the screen needs AVX2")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [16, 47, 300])
@pytest.mark.parametrize(
    "shape", ["uniform", "grid", "heavy tails", "far apart", "near ties", "parallel", "spikes"]
)
def test_the_integer_screens_change_no_label(shape, d, dtype):
    rng = np.random.default_rng(d)
    X = {
        "uniform": lambda: rng.random((3001, d)),
        "grid": lambda: rng.integers(0, 2, (3001, d)),
        "heavy tails": lambda: rng.standard_cauchy((3001, d)) ** 3,
        "far apart": lambda: rng.random((3001, d)) + 1e5 * rng.integers(0, 3, (3001, 1)),
        "near ties": lambda: rng.random((3001, d)),
        # These bring the 16-bit sums, and the pairs of 8-bit products, to their limits.
        "parallel": lambda: rng.choice([-1, 1], (3001, 1)) * (1 + rng.random((3001, d)) / 100),
        "spikes": lambda: (
            rng.choice([-1, 1], (3001, 1)) * (np.arange(d) // 2 == rng.integers(0, d // 2, (3001, 1)))
        ),
    }[shape]().astype(dtype)
    centers = X[:70].copy()
    if shape == "near ties":
        X[:] = (centers[rng.integers(0, 35, len(X))] + centers[rng.integers(35, 70, len(X))]) / 2
        X += (rng.standard_normal(X.shape) * 10 ** rng.uniform(-7, -2, (len(X), 1))).astype(dtype)
    rows, labels = read_only(X), np.empty(len(X), np.int32)
    expected = search(rows, centers)[0]
    for first in range(0, len(X), WIDTH):  # on one tile, the screen cannot give up
        tile = slice(first, first + WIDTH)
        RoundedRows.blank(WIDTH, rows, kept=False).screen(rows[tile], centers, labels[tile])
    assert np.array_equal(labels, expected)
    for first in range(0, len(X), WIDTH):
        tile = slice(first, first + WIDTH)
        assert screen_bytes(rows[tile], centers, labels[tile]) == len(rows[tile])
    assert np.array_equal(labels, expected)
    done = RoundedRows.blank(len(X), rows, kept=False).screen(rows, centers, labels)
    assert shape != "uniform" or done == len(X)
    data = open_data(X, backend="numba")
    data.kept(Labeller).keep_rounded(data, len(centers), passes=100)
    assert np.array_equal(data.run(label_rows, data.space.centers_to_working(centers)), expected)


@pytest.mark.skipif(not MOST_FEATURES, reason="the screen needs AVX2")
@pytest.mark.parametrize("spread", [0, 1e3])
def test_bytes_hand_over_where_they_cannot_part_the_centres(spread):
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((3000, 200)) + spread * rng.integers(0, 2, (3000, 1))).astype(np.float32)
    data, centers = open_data(X, backend="numba"), X[:900] * np.float32(0.9999)
    assert data.kept(Labeller).cheapest(900)[0] is Route.BYTES
    assert np.array_equal(data.run(label_rows, centers), search(read_only(X), centers)[0])
    assert data.kept(Labeller).coarsely == (not spread)
    model = KMeans(900, init=centers, max_iter=1, backend="numba").fit(X)
    for fault in (np.nan, np.inf):
        X[2500, 7] = fault
        with pytest.raises(ValueError, match="row 2500"):
            model.predict(X)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("d", "k"), [(64, 2), (131, 3), (300, 4)])
def test_the_screen_by_rows_changes_no_label_and_no_square(d, k, dtype):
    rng = np.random.default_rng(d)
    X = rng.random((2001, d)).astype(dtype)
    centers = X[:k].copy()
    # Every tenth row is within rounding of a tie.
    X[::10] = (centers[0] + centers[1]) / 2 + np.finfo(dtype).eps * rng.standard_normal((201, d))
    data = open_data(X, backend="numba")
    assert data.kept(Labeller).cheapest(k)[0] is Route.ROWS
    expected = search(read_only(X), centers)[0]
    for span in (slice(0, 2001), slice(1, 10)):
        labels, squares = nearest["numba"](Block(data, span), centers)
        assert np.array_equal(labels, expected[span])
        assert np.array_equal(squares, own_squares(read_only(X[span]), centers, labels))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("n", "d"), [(127, 5), (128, 4), (1003, 37), (70_001, 17)])
def test_rows_stored_by_column_are_read_as_they_are(n, d, dtype):
    X = np.asfortranarray(np.random.default_rng(n).standard_normal((n + 5, d)), dtype)[3:-2]
    data = open_data(X, backend="numba")
    extent = data.run(scan, "euclidean")
    assert np.array_equal([extent.low, extent.high], [X.min(axis=0), X.max(axis=0)])
    assert np.array_equal(data.whole(), X)
    X[-1, -1] = np.nan
    assert data.run(scan, "euclidean").bad_cell == (n - 1, d - 1)


@pytest.mark.parametrize("offset", [0, 30, 1e5])
def test_fuzzy_sums_of_wide_rows_keep_the_digits_of_each_cluster(backend, offset):
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((1500, 37)) + offset * (np.arange(1500) % 7)[:, None]).astype(np.float32)
    centers = np.stack([X[j::7].mean(axis=0) for j in range(7)])
    sums = open_data(X, backend=backend).run(fuzzy_sums, centers[None], 2.0)
    u = 1 / cdist(X, centers, "sqeuclidean")
    pull = (u / u.sum(axis=1, keepdims=True)) ** 2
    expected = pull.T @ X.astype(float) / pull.sum(axis=0)[:, None]
    assert_close(sums.total[0] / sums.weight[0, :, None], expected, 0, 1e-4)


def test_keeping_the_labels_between_the_passes_of_a_sample_changes_no_draw():
    X = blobs(30_000, 40, 5)[0]
    data = open_data(X, backend="numba", sample_weight=np.arange(30_000) % 3)
    arguments = X[:9].copy(), lambda costs: (500 / costs.cost.sum(), 50 / costs.weight[0]), 7
    kept, plain = data.run(draw_sample, *arguments), draw_sample.definition(data, *arguments)
    assert 800 < len(kept.index) < 1100
    assert np.array_equal(kept.index, plain.index)
    assert np.array_equal(kept.weight, plain.weight)
