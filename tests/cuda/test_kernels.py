"""Every path through the centre kernels against NumPy, with several ranges and several tiles in each."""

import numpy as np
import pytest

from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.backends.cuda import passes, shapes
from gpuclust.backends.space import Distance
from gpuclust.backends.steps.centers import assign, center_sums, cluster_costs, farthest_rows, label_rows
from gpuclust.backends.steps.distances import all_distances
from gpuclust.backends.steps.fuzzy import fuzzy_memberships, fuzzy_sums
from gpuclust.backends.steps.runs import Status, Stopping, move_centers, start_fuzzy
from gpuclust.backends.steps.seeding import draw_rows, seed_plus_plus
from gpuclust.inputs.opening import open_data
from tests.emulator import emulation, to_device, to_host
from tests.helpers import assert_close, blobs

SHAPES = [
    (4400, 2, 5),
    (2300, 1, 1100),  # more centres than are staged at once
    (2200, 3, 300),
    (2500, 8, 17),
    (1300, 13, 270),  # too many sums for shared memory
    (1100, 16, 64),
    (1100, 17, 3),  # the narrow tile
    (700, 70, 20),
    (700, 64, 64),  # the wide tile
    (530, 21, 150),
    (530, 300, 4),
    (530, 700, 9),
]


@pytest.fixture(autouse=True)
def long_ranges(monkeypatch):
    monkeypatch.setattr(shapes, "MOST_RANGES", 2)


def both(X, **options):
    return [open_data(X, backend=backend, **options) for backend in ("cuda", "numpy")]


def advanced(run):
    while Status.RUNNING in run.status:
        run.advance()
    return run


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("n", "d", "k"), SHAPES)
def test_hard_steps_on_a_grid_full_of_ties(cuda, n, d, k, dtype):
    # Small integers make every distance and sum exact, so the back ends must agree to the bit.
    rng = np.random.default_rng(n)
    X = rng.integers(0, 2 + 2000 // d**3, (n, d)).astype(dtype)
    ours, reference = both(X, sample_weight=rng.integers(0, 4, n) if k % 2 else None)
    batch = X[rng.integers(n, size=(2, k))]
    calls = [
        lambda data: data.run(center_sums, batch),
        lambda data: data.run(cluster_costs, batch),
        lambda data: data.run(assign, batch[1])[1],
        lambda data: data.run(farthest_rows, batch[0], 7),
    ]
    for call in calls:
        for name, expected in vars(call(reference)).items():
            assert np.array_equal(getattr(call(ours), name), expected), name
    assert np.array_equal(ours.run(label_rows, batch[0]), reference.run(label_rows, batch[0]))
    drawn, expected = (
        data.run(draw_rows, batch[0], 2**-9, np.full(k, 0.125), 2**63 + 5) for data in (ours, reference)
    )
    assert np.array_equal(drawn.index, expected.index)
    assert_close(drawn.weight, expected.weight)


@pytest.mark.parametrize(("n", "d", "k"), [(900, 150, 40), (2500, 3, 1300)])
def test_sorting_the_labels_changes_no_sum(cuda, monkeypatch, n, d, k):
    X, rng = blobs(n, d, 6, spread=3, dtype="float32")[0], np.random.default_rng(n)
    data, batch = open_data(X, backend="cuda", sample_weight=rng.random(n)), X[rng.integers(n, size=(3, k))]
    batch[1] = lloyd(data, batch[1:2], Stopping(99, 0.0)).centers[0]  # this start ends first
    expected = lloyd(data, batch, Stopping(4, 0.0)).centers
    monkeypatch.setattr(passes, "SCANNING_TASKS", 0)
    assert np.array_equal(lloyd(data, batch, Stopping(4, 0.0)).centers, expected)


@pytest.mark.parametrize(("dtype", "m"), [("float32", 2), ("float32", 1.2), ("float64", 2), ("float64", 3)])
@pytest.mark.parametrize(("n", "d", "k"), SHAPES)
def test_fuzzy_steps(cuda, n, d, k, dtype, m):
    X, rng = blobs(n, d, 6, spread=3, dtype=dtype)[0], np.random.default_rng(n)
    ours, reference = both(X, sample_weight=rng.integers(0, 4, n) if k % 2 else None)
    batch = (X[rng.integers(n, size=(2, k))] + rng.random((2, k, d)) * (np.arange(k) % 2)[:, None]).astype(
        dtype
    )
    rtol = 3e-5 if dtype == "float32" else 1e-10
    sums, expected = ours.run(fuzzy_sums, batch, m), reference.run(fuzzy_sums, batch, m)
    assert_close(sums.weight, expected.weight, rtol, 1e-20)
    assert_close(sums.objective, expected.objective, rtol)
    assert_close(sums.total, expected.total, 0, 30 * rtol * expected.weight.max())
    assert_close(
        ours.run(fuzzy_memberships, batch[0], m), reference.run(fuzzy_memberships, batch[0], m), rtol, 1e-30
    )


@pytest.mark.parametrize("d", [2, 40])
@pytest.mark.parametrize("m", [2, 1.5, 50])
def test_float32_fuzzy_centres_of_tight_distant_clusters(cuda, d, m):
    rng = np.random.default_rng(0)
    middles = np.outer([0, 1e3, -1e5, *np.arange(1, 8) * 1e4], np.ones(d))
    X = (middles[np.arange(3000) % 10] + 0.05 * rng.standard_normal((3000, d))).astype("float32")
    batch = middles[None].astype("float32")
    moved, expected = (move_centers(middles[None], data.run(fuzzy_sums, batch, m), False) for data in both(X))
    assert_close(moved - middles, expected - middles, 1e-3, 1e-6)


@pytest.mark.parametrize("d", [2, 40])
@pytest.mark.parametrize(("m", "far"), [(2, 1e12), (1.05, 300), (50, 1)])
def test_pulls_too_small_for_float32_still_move_their_centre(cuda, d, m, far):
    X = np.random.default_rng(0).random((600, d)).astype("float32")
    batch = X[None, :12] + np.float32(0.01)
    batch[0, 0] = far
    sums, expected = (data.run(fuzzy_sums, batch, m) for data in both(X))
    assert 0 < expected.weight[0, 0] < 1e-40
    assert_close(sums.weight, expected.weight, 1e-3)


@pytest.mark.parametrize("kind", Distance)
@pytest.mark.parametrize(("n", "other", "d"), [(300, 3, 1), (70, 32, 19), (130, 132, 4), (129, 67, 35)])
def test_distances(cuda, n, other, d, kind):
    X = blobs(n + other, d, 3, dtype="float32")[0]
    found, expected = (
        data.wrap_working_rows(X[:n]).run(all_distances, data.wrap_working_rows(X[n:]), kind, 0.25)
        for data in both(X)
    )
    assert_close(found, expected, 2e-6)


@pytest.mark.parametrize(("n", "d", "trials"), [(9000, 2, 4), (700, 19, 20), (3, 1, 2)])
def test_plus_plus_over_many_tiles_and_trials(cuda, n, d, trials):
    rng = np.random.default_rng(n)
    X, draws = rng.integers(0, 9, (n, d)).astype(float), rng.random((2, 6, trials))
    draws[1, 2] = np.nextafter(1, 0)
    found, expected = (data.run(seed_plus_plus, draws) for data in both(X, sample_weight=np.arange(n) % 3))
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("n", "d", "k"), [(2500, 3, 6), (600, 150, 30)])
def test_runs_follow_the_host_rule(cuda, n, d, k, metric):
    ours, reference = both(blobs(n, d, 4, spread=4)[0], metric=metric)
    batch = reference.take(np.arange(3 * k)).reshape(3, k, d)
    batch[1, 1] = batch[1, 0]  # a cluster that starts empty
    for make in (
        lambda data: lloyd(data, batch, Stopping(19, 0.0, keep_path=True)),
        lambda data: advanced(data.run(start_fuzzy, batch[::2], 1.5, Stopping(11, 1e-4, keep_path=True))),
    ):
        run, expected = make(ours), make(reference)
        assert (run.n_iter.tolist(), run.status.tolist()) == (
            expected.n_iter.tolist(),
            expected.status.tolist(),
        )
        for start in range(len(run.centers)):
            assert_close(np.array(run.paths[start]), np.array(expected.paths[start]), 1e-7, 1e-8)
            assert_close(run.objectives[start], expected.objectives[start], 1e-9)
            assert np.array_equal(run.centers[start], run.paths[start][-1])


@pytest.mark.parametrize(("n", "d", "k"), [(2500, 3, 6), (600, 40, 5), (600, 90, 70)])
def test_neither_thread_order_nor_batching_changes_a_bit(n, d, k):
    X = blobs(n, d, 4, spread=4, dtype="float32")[0]
    batch, results = X[: 3 * k].reshape(3, k, d), []
    for seed, starts in enumerate([batch, batch[2:]]):
        with emulation(seed=seed):
            data = open_data(to_device(X), backend="cuda")
            hard, fuzzy = (
                lloyd(data, starts, Stopping(3, 0.0)),
                data.run(start_fuzzy, starts, 1.7, Stopping(3, 0.0)),
            )
            centers = advanced(fuzzy).centers[-1]
            results.append((hard.centers[-1], centers, to_host(data.run(fuzzy_memberships, centers, 1.7))))
    assert all(np.array_equal(*pair) for pair in zip(*results, strict=True))
