"""Rows that do not fit the GPU pass through it in blocks, and give the same bits."""

import itertools
from unittest import mock

import numpy as np
import pytest

from gpuclust import BestK, FuzzyCMeans, KMeans, metrics
from gpuclust.backends.cuda import pinned, runtime, source
from gpuclust.backends.cuda.shapes import Ranges
from gpuclust.backends.steps.centers import label_rows
from gpuclust.inputs.opening import open_data
from tests.emulator import emulation, stand_in, to_device, to_host
from tests.emulator.machine import PinnedMemory
from tests.helpers import blobs


def outcomes(X, weights, metric):
    options = {"metric": metric, "max_iter": 2, "backend": "cuda"}
    start = np.array(X[:4], float)
    start[3] = start[2]  # an empty cluster needs the farthest rows
    hard = KMeans(4, init=start, **options).fit(X, sample_weight=weights)
    fuzzy = FuzzyCMeans(3, init=start[:3], m=1.6, **options).fit(X, sample_weight=weights)
    return [
        *(hard.cluster_centers_, hard.labels_, hard.inertia_, hard.predict(X), hard.transform(X)),
        *(fuzzy.cluster_centers_, fuzzy.memberships_, fuzzy.objective_history_),
        metrics.davies_bouldin_score(X, hard.labels_, backend="cuda"),
        metrics.xie_beni_score(X, fuzzy.memberships_, fuzzy.cluster_centers_, backend="cuda"),
    ]


def assert_identical(found, expected):
    assert [np.array_equal(*pair) for pair in zip(found, expected, strict=True)] == [True] * len(expected)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("n", "d", "dtype", "metric", "weighted"),
    [
        (26_000, 8, "float64", "euclidean", True),
        (5_000, 80, "float32", "cosine", False),
        (20_000, 40, "float16", "euclidean", False),
    ],
)
def test_streamed_equals_resident(n, d, dtype, metric, weighted, tmp_path):
    np.save(tmp_path / "rows.npy", blobs(n, d, 3, dtype=dtype)[0])
    X = np.load(tmp_path / "rows.npy", mmap_mode="r")
    weights = np.random.default_rng(0).random(n) if weighted else None
    with emulation():
        resident = outcomes(X, weights, metric)
    with emulation(memory=1_500_000) as machine:
        assert X.nbytes > machine.memory
        assert_identical(outcomes(X, weights, metric), resident)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_block_arrives_while_the_kernels_of_the_one_before_are_queued(dtype, monkeypatch):
    monkeypatch.setattr(pinned, "PIECE_BYTES", 20_000)
    X = blobs(30_000, 16, 3, dtype=dtype)[0]
    expected = open_data(X, backend="numpy").run(label_rows, X[:3].astype("float32"))
    with emulation(memory=900_000) as machine:
        data = open_data(X, backend="cuda")
        machine.events.clear()
        assert np.array_equal(data.run(label_rows, X[:3].astype("float32")), expected)
    steps = [event for event, _ in itertools.groupby(it for it in machine.events if it != "arrival")]
    blocks = steps.count("launch")
    assert blocks > 3
    assert steps == ["wait", *["copy", "wait", "launch"] * blocks]


@pytest.mark.parametrize("order", "CF")
def test_large_rows_arrive_in_pinned_pieces(order, monkeypatch):
    monkeypatch.setattr(pinned, "PIECE_BYTES", 5000)
    monkeypatch.setattr(stand_in.cuda, "alloc_pinned_memory", pin := mock.Mock(wraps=PinnedMemory))
    X = np.array(blobs(3000, 2, 3)[0], order=order)
    with emulation():
        assert np.array_equal(to_host(open_data(X, backend="cuda").whole()), X)
    assert 0 < max(call.args[0] for call in pin.call_args_list) <= 5000


def test_memory_in_another_pool_is_found():
    X = blobs(30_000, 16, 3, dtype="float32")[0]
    with emulation(memory=8 * X.nbytes, foreign_pool=True) as machine:
        assert 0.7 * machine.memory < runtime.free_bytes() <= machine.memory
        KMeans(3, init=X[:3], max_iter=3, backend="cuda").fit(X)
    assert machine.counts["uploads_bytes"] < 1.1 * X.nbytes


def test_seeding_and_swaps_stream():
    X, results = blobs(1500, 60, 3)[0], []
    for memory in (1 << 30, X.nbytes):
        with emulation(memory=memory):
            model = KMeans(3, n_init=1, random_state=0, backend="cuda").fit(X)
            results.append([model.cluster_centers_, model.labels_])
    assert_identical(*results)


@pytest.mark.large
def test_a_search_streams():
    X, results = blobs(80_000, 8, 3, spread=0.3)[0], []
    options = {"k_range": [3, 4], "index": "davies_bouldin", "random_state": 0, "backend": "cuda"}
    for memory in (1 << 30, X.nbytes):
        with emulation(memory=memory):
            search = BestK(KMeans(n_init=1), **options).fit(X)
            results.append([search.labels_, search.scores_["davies_bouldin"]])
    assert_identical(*results)


def test_narrow_device_input_is_widened_block_by_block(monkeypatch):
    monkeypatch.setattr(source, "_ALWAYS_HELD", 0)
    X = np.random.default_rng(0).integers(0, 256, (6000, 64), np.uint8)
    with emulation() as machine:
        narrow = KMeans(2, init=X[:2], max_iter=2, tol=0).fit(to_device(X))
        assert machine.peak < 2.6 * X.nbytes
        wide = KMeans(2, init=X[:2], max_iter=2, tol=0).fit(to_device(X.astype("float32")))
        assert_identical(*([model.cluster_centers_, to_host(model.labels_)] for model in (narrow, wide)))


def test_long_passes_are_cut_so_that_ctrl_c_is_noticed(monkeypatch):
    X = blobs(5000, 3, 4)[0]
    with emulation() as machine:
        whole = KMeans(4, init=X[:4], backend="cuda").fit(X)
        waits = machine.counts.pop("waits")
        monkeypatch.setattr(runtime, "work_per_wait", lambda dtype: 50_000)
        cut = KMeans(4, init=X[:4], backend="cuda").fit(X)
        assert machine.counts["waits"] >= waits + 4 * cut.n_iter_
    assert_identical([cut.cluster_centers_, cut.inertia_], [whole.cluster_centers_, whole.inertia_])


@pytest.mark.parametrize(("n", "d", "k"), [(10**9, 32, 64), (10**8, 768, 10_000), (3 * 10**8, 768, 1000)])
def test_a_range_and_all_partial_sums_of_huge_data_fit_a_small_gpu(n, d, k):
    ranges = Ranges.of(n, 4 * d, k * (d + 1), 128)
    assert ranges.rows * 4 * d + ranges.count * 8 * k * (d + 1) < 10e9 < n * 4 * d
