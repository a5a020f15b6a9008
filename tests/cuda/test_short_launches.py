"""No launch outgrows its budget, and cutting the work changes no result.

The budgets are scaled down, so that small data needs many launches. The emulator counts the multiply-adds.
"""

import itertools
import math

import numpy as np
import pytest

from gpuclust import FLAME, KMeans, metrics, use_backend
from gpuclust.backends.cuda import runtime, shapes, slices
from gpuclust.backends.steps.centers import center_sums
from gpuclust.backends.steps.fuzzy import fuzzy_sums
from gpuclust.backends.steps.seeding import seed_plus_plus
from gpuclust.inputs.opening import open_data
from tests.cuda.counting import count_calls
from tests.emulator import emulation
from tests.helpers import assert_close, blobs

MULTIPROCESSORS = 2


def assert_bounded(monkeypatch, kernels, call, block_work, rtol=0.0, each=2, by_block=True):
    """Run `call` with the usual budgets and with small ones. A multiply-add counts `each` instructions."""
    launches, launch_work = count_calls(monkeypatch, kernels), 10 * block_work * MULTIPROCESSORS
    with emulation(), use_backend("cuda"):
        expected = call()
        for kernel in kernels:
            uncut = [each * counts for name, counts in launches if name == kernel]
            assert any(work.max() > block_work or work.sum() > launch_work for work in uncut), kernel
        launches.clear()
        monkeypatch.setattr(slices, "BLOCK_WORK", block_work)
        monkeypatch.setattr(runtime, "multiprocessors", lambda: MULTIPROCESSORS)
        monkeypatch.setattr(runtime, "work_per_wait", lambda dtype: launch_work)
        found = call()
    # A block that counts its work stops within one step of its budget.
    assert not by_block or max(each * counts.max() for _, counts in launches) <= 1.5 * block_work
    assert max(each * counts.sum() for _, counts in launches) <= 1.5 * launch_work
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, rtol)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("n_blocks", "length", "work"), [(3, 2**31, 1e4), (10**5, 10**5, 1e4), (99, 99, 1e7)]
)
def test_the_real_budgets_on_a_slow_card(monkeypatch, dtype, n_blocks, length, work):
    # 14 multiprocessors of 64 lanes at 1 GHz, with float64 at 1/64 of that.
    slowdown = 64 if dtype == "float64" else 1
    monkeypatch.setattr(runtime, "multiprocessors", lambda: 14)
    monkeypatch.setattr(runtime, "slowdown", lambda dtype: slowdown)
    with emulation():
        data = open_data(np.eye(2, dtype=dtype), backend="cuda")
        parts = itertools.islice(slices.sliced_launches(data, n_blocks, length, work), 1000)
        turns = [math.ceil(grid / 14) * (part["to"] - part["from"]) for grid, part in parts]
    assert 0 < max(turns) * work * slowdown / 64e9 < 0.2


@pytest.mark.parametrize(
    ("n", "d", "k", "kernels"),
    [
        (20_000, 4, 100, ("fuzzy_step_points",)),
        (3000, 4, 1500, ("fuzzy_step_points", "note_shares_points")),
        (700, 20, 1200, ("fuzzy_step_tiles", "note_shares_tiles")),
    ],
)
def test_fuzzy_steps(monkeypatch, n, d, k, kernels):
    monkeypatch.setattr(shapes, "MOST_RANGES", 1 + (n > 1000))
    X = blobs(n + 2 * k, d, 5, dtype="float32")[0]

    def call():
        sums = open_data(X[:n], backend="cuda").run(fuzzy_sums, X[n:].reshape(2, k, d), 2)
        return sums.weight, sums.objective, sums.total / sums.weight[..., None] + 100

    assert_bounded(monkeypatch, kernels, call, 3e6, rtol=1e-5)


@pytest.mark.parametrize(("d", "count", "kernel"), [(7, 5, "chunks"), (7, 50, "chunks"), (12, 30, "tiles")])
def test_neighbours_when_one_far_row_spoils_the_boxes(monkeypatch, d, count, kernel):
    X = np.random.default_rng(0).integers(4, size=(2500, d)).astype("float32")
    X[0] = 1e6
    assert_bounded(monkeypatch, (f"search_{kernel}",), lambda: metrics.nearest_neighbors(X, count), 1e6)


@pytest.mark.parametrize(
    ("n", "d", "k", "kernel"),
    [(20_000, 4, 30, "lloyd_steps"), (3000, 16, 900, "assign_rows"), (900, 20, 700, "assign_rows")],
)
def test_lloyd_steps(monkeypatch, n, d, k, kernel):
    monkeypatch.setattr(shapes, "MOST_RANGES", 2)
    X = blobs(n, d, 5, dtype="float32")[0]

    def call():
        model = KMeans(k, init=X[:k], max_iter=3, tol=0).fit(X)
        return model.cluster_centers_, model.labels_, model.predict(X), model.inertia_

    # In the emulator one block takes all the tasks of a launch with phases.
    assert_bounded(monkeypatch, (kernel,), call, 1e6, rtol=1e-6, by_block=kernel != "lloyd_steps")


def test_a_task_of_a_lloyd_step(monkeypatch):
    monkeypatch.setattr(shapes, "MOST_RANGES", 2)
    X = blobs(20_000, 4, 5, dtype="float32")[0]
    call = lambda: [open_data(X, backend="cuda").run(center_sums, X[None, :30]).total]  # noqa: E731
    assert_bounded(monkeypatch, ("lloyd_steps",), call, 1e6, rtol=1e-12)


def test_plus_plus(monkeypatch):
    X, draws = blobs(2000, 20, 5, dtype="float32")[0], np.random.default_rng(0).random((1, 40, 5))
    call = lambda: [open_data(X, backend="cuda").run(seed_plus_plus, draws)]  # noqa: E731
    assert_bounded(monkeypatch, ("seed_plus_plus",), call, 1e6, by_block=False)


def test_few_queries_with_many_neighbours(monkeypatch):
    X = blobs(30_000, 12, 3, dtype="float32")[0]
    assert_bounded(monkeypatch, ("search_tiles",), lambda: metrics.nearest_neighbors(X, 70, X[:3] + 1), 1e6)


def test_approximate_neighbours(monkeypatch):
    X = blobs(1500, 20, 12, dtype="float32")[0]
    search = lambda: metrics.nearest_neighbors(X, 5, search="approximate")  # noqa: E731
    assert_bounded(monkeypatch, ("search_tiles",), search, 4e5)


@pytest.mark.parametrize(("d", "kernel"), [(3, "summarise_points"), (20, "summarise_tiles")])
def test_all_pairs(monkeypatch, d, kernel):
    X, labels = blobs(1300, d, 3, spread=4, dtype="float32")
    labels[:60] = 3 + np.arange(60) // 2

    def call():
        scores = (metrics.dunn_score, metrics.cs_score, metrics.cop_score)
        return metrics.silhouette_samples(X, labels) + 2, *(score(X, labels) for score in scores)

    assert_bounded(monkeypatch, (kernel,), call, 1e6, rtol=1e-6)


def test_dbcv(monkeypatch):
    X, labels = blobs(700, 30, 2, dtype="float32")
    score = lambda: [metrics.dbcv_score(X, labels)]  # noqa: E731
    assert_bounded(monkeypatch, ("inner_closeness", "outer_reach"), score, 6e5, rtol=1e-6)


def test_fuzzy_scatter(monkeypatch):
    monkeypatch.setattr(shapes, "MOST_RANGES", 2)
    X, U = blobs(3000, 3, 4, dtype="float32")[0], np.random.default_rng(0).dirichlet(np.ones(100), 3000)
    score = lambda: [metrics.xie_beni_score(X, U.astype("float32"), X[:100], m=1.5)]  # noqa: E731
    assert_bounded(monkeypatch, ("fuzzy_scatter",), score, 4e6, rtol=1e-6, each=100)


def test_membership_sweeps(monkeypatch):
    X = blobs(2500, 2, 12, spread=2)[0]
    fit = lambda: [FLAME(None, tol=0.2).fit(X).memberships_.toarray()]  # noqa: E731
    assert_bounded(monkeypatch, ("update_memberships", "find_unsettled"), fit, 1.1e6, each=100)
