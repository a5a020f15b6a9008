"""Runs whose steps are taken inside one kernel by a team of threads, against the definitions in NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuclust import FuzzyCMeans, KMeans
from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.backends.numba import team, team_run
from gpuclust.backends.steps.fuzzy import fuzzy_sums
from gpuclust.backends.steps.runs import HostRun, Status, Stopping, start_fuzzy, start_lloyd
from gpuclust.inputs.opening import open_data
from gpuclust.inputs.tables import read_table
from tests.helpers import assert_close, blobs, topics


def opened(X, metric, weighted):
    weights = np.random.default_rng(1).integers(0, 4, len(X)) if weighted else None
    return [open_data(X, backend=name, metric=metric, sample_weight=weights) for name in ("numba", "numpy")]


@pytest.mark.parametrize("keep_path", [False, True])
@pytest.mark.parametrize(
    ("d", "metric", "weighted"), [(1, "euclidean", False), (3, "euclidean", True), (13, "cosine", True)]
)
def test_lloyd_takes_the_steps_of_the_definition(d, metric, weighted, keep_path):
    sources = opened(blobs(20_011, d, 5, spread=3)[0], metric, weighted)
    batch = sources[0].take(np.arange(21)).reshape(3, 7, d).copy()
    batch[1, 4] = batch[1, 2]  # an empty cluster
    ours, expected = (
        lloyd(data, batch, Stopping(25, np.array([1e-3, 1e-6, -1]), keep_path)) for data in sources
    )
    assert not isinstance(ours, HostRun)
    assert ours.status.tolist() == expected.status.tolist() and ours.status[2] == Status.OUT_OF_STEPS
    assert ours.n_iter.tolist() == expected.n_iter.tolist()
    assert_close(ours.centers, expected.centers, 1e-10, 1e-12)
    for path, reference in zip(ours.paths, expected.paths, strict=True):
        assert_close(np.array(path), np.array(reference), 1e-10, 1e-12)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("d", "m"), [(1, 2), (2, 2), (3, 2), (4, 2), (3, 1.5), (19, 2)])
def test_fuzzy_takes_the_steps_of_the_definition(d, m, weighted):
    sources = opened(blobs(9_001, d, 5, spread=2)[0], "euclidean", weighted)
    batch = sources[0].take(np.arange(10)).reshape(2, 5, d)
    ours, expected = runs = [data.run(start_fuzzy, batch, m, Stopping(12, -1.0, True)) for data in sources]
    for run in runs:
        while Status.RUNNING in run.status:
            run.advance()
    assert not isinstance(ours, HostRun) and ours.n_iter.tolist() == [12, 12]
    assert_close(np.array(ours.paths), np.array(expected.paths), 1e-9, 1e-11)
    assert_close(np.array(ours.objectives), np.array(expected.objectives), 1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("d", [1, 3])
def test_narrow_fuzzy_rows_at_the_ends_of_the_working_range(dtype, d):
    rng = np.random.default_rng(0)
    X = np.vstack([rng.random((100, d)) * 2.0**-20 + 2.0**-20, rng.random((101, d)) * 2.0**47]).astype(dtype)
    for centers in X[[0, 1, 1, 150, 151]], X[[0] * 300], X[100:103] * 4:
        ours, expected = (data.run(fuzzy_sums, centers[None], 2.0) for data in opened(X, "euclidean", False))
        assert_close(ours.weight, expected.weight, 1e-5)
        assert_close(ours.total, expected.total, 1e-4)
        assert_close(ours.objective, expected.objective, 1e-5)
    assert FuzzyCMeans(2, m=2, backend="numba").fit(X[[0, 150]].repeat(9, axis=0)).objective_ == 0


def test_a_very_light_row_on_a_centre_keeps_its_pull():
    X = np.array([[0, 0], [1, 0], [0, 1], [1e6, 1e6], [1.05e6, 1e6]], np.float32)
    ours, expected = (
        open_data(X, backend=name, sample_weight=[1, 1, 1, 1e-24, 1e-24]).run(
            fuzzy_sums, X[None, [0, 3]], 2.0
        )
        for name in ("numba", "numpy")
    )
    assert_close(ours.weight, expected.weight, 1e-5)


@pytest.mark.parametrize("gaps", [False, True])
def test_steps_that_would_keep_ctrl_c_waiting_are_not_a_teams(gaps):
    X = np.random.default_rng(0).random((300_000, 11), np.float32)
    X[-1, 0] = np.nan if gaps else 0
    data = open_data(read_table(X, nan_policy="omit"), backend="numba")
    assert isinstance(data.run(start_lloyd, X[None, :5_000], Stopping(3, 0.0)), HostRun)
    assert not isinstance(data.run(start_lloyd, X[None, :5], Stopping(3, 0.0)), HostRun)


def test_sums_are_taken_afresh_when_a_huge_row_has_passed_through():
    X = np.append(np.random.default_rng(0).random(90_000) * 1e-3, [1e13, 1.3e13, 1.4e13])[:, None]
    run = lloyd(open_data(X, backend="numba"), np.array([[[0.9e13], [1.2e13]]]), Stopping(50, 0.0))
    assert_close(run.centers[0, :, 0], [X[:-3].mean(), X[-3:].mean()], 1e-12)


@pytest.mark.parametrize("kind", [KMeans, FuzzyCMeans])
def test_no_bit_depends_on_the_members_or_on_other_teams(kind, monkeypatch):
    X = np.random.default_rng(0).random((40_000, 3))

    def fit(_=None):
        return kind(9, init=X[:9], tol=0, max_iter=30, backend="numba").fit(X).center_history_.tobytes()

    found = set()
    monkeypatch.setattr(team_run, "useful_members", lambda *_: 64)
    for members in (1, 2, 7):
        monkeypatch.setattr(team, "free_threads", lambda members=members: members)
        found.add(fit())
    with ThreadPoolExecutor(6) as pool:  # with more threads than cores, members wait too long and leave
        found.update(pool.map(fit, range(24)))
    assert len(found) == 1


@pytest.mark.parametrize(
    ("k", "metric", "weighted"), [(3, "cosine", True), (7, "euclidean", False), (21, "cosine", False)]
)
def test_sparse_rows_take_the_steps_of_the_definition(k, metric, weighted):
    rows = topics(6_001, 900, 12, words=5)[0].astype(np.float64)
    weights = np.random.default_rng(1).integers(0, 4, 6_001) if weighted else None
    sources = [
        open_data(rows, backend=name, metric=metric, sample_weight=weights) for name in ("numba", "numpy")
    ]
    batch = (
        sources[0]
        .space.centers_from_means(np.random.default_rng(0).random((2 * k, 900)) / 30)
        .reshape(2, k, -1)
    )
    batch[1, 2] = batch[1, 1]  # an empty cluster
    ours, expected = (lloyd(data, batch, Stopping(9, -1.0)) for data in sources)
    assert not isinstance(ours, HostRun) and ours.n_iter.tolist() == [9, 9]
    assert_close(ours.centers, expected.centers, 1e-10, 1e-13)
