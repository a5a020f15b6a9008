"""FLAME's per-row work on a GPU: the CPU's results, with only arrays the size of the basins on the host."""

import pickle

import numpy as np
import pytest

from gpuclust import FLAME, KMeans, metrics
from gpuclust.algorithms.flame import memberships, partition
from gpuclust.backends.cuda import array_ops, runtime
from gpuclust.datasets import make_noisy
from gpuclust.inputs.opening import open_data
from tests.emulator import emulation, to_device, to_host
from tests.helpers import assert_close, blobs


def jittered(places, times, noise):
    X = blobs(places, 2, 3)[0].repeat(times, axis=0)
    return X + np.random.default_rng(0).normal(scale=noise, size=X.shape)


def striped():
    X = blobs(1500, 2, 2)[0]
    return np.column_stack([X[:, 0].round(), X[:, 1]])


CASES = {
    "noise": (make_noisy(900, n_clusters=3, noise=0.1, random_state=0)[0], {}),
    "far knot": (np.vstack([blobs(500, 2, 2)[0], blobs(14, 2, 1)[0] + 500]), {"n_clusters": 2}),
    "published": (blobs(600, 2, 3)[0], {"n_clusters": None, "outlier_threshold": -1, "weights": "distance"}),
    "copies": (blobs(400, 3, 3)[0][np.random.default_rng(0).integers(400, size=900)], {}),
    "multiples": (np.vstack([blobs(200, 5, 2)[0] * factor for factor in (1, 3, 7)]), {"metric": "cosine"}),
    "stripes": (striped(), {}),
    "near-copies": (jittered(250, 4, 1e-4), {}),
    "clumps": (jittered(120, 14, 1e-4), {}),
    "approximate": (blobs(1500, 20, 12)[0], {"search": "approximate"}),
}


def assert_same_model(ours, theirs):
    assert np.array_equal(ours.labels_, theirs.labels_)
    assert np.array_equal(ours.support_indices_, theirs.support_indices_)
    assert np.array_equal(ours.outlier_indices_, theirs.outlier_indices_)
    assert_close(ours.density_, theirs.density_, rtol=1e-9)
    assert_close(ours.memberships_.toarray(), theirs.memberships_.toarray(), rtol=0, atol=2e-3)
    assert_close(ours._outlier_limits.distance, theirs._outlier_limits.distance, rtol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_the_gpu_finds_what_the_cpu_does(cuda, monkeypatch, case):
    monkeypatch.setattr(array_ops, "_RANGE_VALUES", 4000)
    X, options = CASES[case]
    ours, theirs = FLAME(**options).fit(to_device(X)), FLAME(**options, backend="numpy").fit(X)
    assert np.array_equal(to_host(ours.cut(2)), theirs.cut(2))
    assert np.array_equal(to_host(ours.predict(to_device(X[:50] * 1.01))), theirs.predict(X[:50] * 1.01))
    assert_same_model(pickle.loads(pickle.dumps(ours)), theirs)
    for model in (ours, theirs):
        assert (model._coarse_graph is not None) == (case in ("stripes", "near-copies", "clumps"))


def bytes_beside_the_attributes(X, **options):
    """Return the bytes that a fit of device rows downloads but does not return, and the fitted model."""
    with emulation() as machine:
        model = FLAME(**options).fit(to_device(X))
    table = model.memberships_
    wanted = table.data, table.indices, table.indptr, model.support_indices_, model.outlier_indices_
    return machine.counts["downloads_bytes"] - sum(array.nbytes for array in wanted), model


@pytest.mark.parametrize("copies", [1, 3])
def test_no_array_of_the_rows_reaches_the_host(copies):
    # Density falls steadily from the middle of each spiral, so there are only two basins.
    turn = np.arange(1, 2001)
    spiral = turn[:, None] ** 0.9 * np.column_stack([np.cos(2.4 * turn), np.sin(2.4 * turn)])
    X = np.vstack([spiral, spiral + 12_000]).repeat(copies, axis=0)
    extra, model = bytes_beside_the_attributes(X, n_clusters=2, outlier_threshold=None)
    assert len(model.support_indices_) == model.n_clusters_ == 2
    assert extra < 2000  # half a byte a row


@pytest.mark.parametrize("case", [case for case in CASES if case != "approximate"])
def test_no_download_is_longer_than_the_basins_or_their_borders(monkeypatch, case):
    summarize, download, sizes, downloads = partition.summarize_basins, runtime.download, [], []

    def summarized(*arguments):
        stats = summarize(*arguments)
        sizes.extend([len(stats.peaks.supports), len(stats.borders.left)])
        return stats

    monkeypatch.setattr(partition, "summarize_basins", summarized)
    monkeypatch.setattr(
        runtime, "download", lambda *given: downloads.append(download(*given)) or downloads[-1]
    )
    X, options = CASES[case]
    model = bytes_beside_the_attributes(X, **options)[1]
    table = model.memberships_
    longer = [len(array) for array in downloads if len(array) > max(sizes)]
    assert longer == [table.nnz, table.nnz, len(X) + 1]


def test_the_approximate_search_downloads_only_its_calibration():
    X = blobs(3000, 17, 20)[0].astype(np.float32)
    with emulation() as machine:
        metrics.nearest_neighbors(to_device(X), 10, search="approximate")
    assert any(name.startswith("merge_ranges") for name, *_ in machine.launched)
    # 256 queries rank all 110 cells, and the cells' centres come back from k-means.
    assert machine.counts["downloads_bytes"] - 256 * 110 * 8 < 8 * 256 * 11 + 20 * 110 * 17


def test_the_order_of_threads_changes_no_bit():
    fits = []
    for seed in (1, 2):
        with emulation(seed=seed):
            fits.append(pickle.dumps(FLAME(backend="cuda").fit(CASES["copies"][0])))
    assert fits[0] == fits[1]


def test_a_model_of_host_rows_holds_no_gpu_memory():
    with emulation() as machine:
        model = FLAME(backend="cuda").fit(CASES["near-copies"][0])
        assert model.cut(2).max() == 1
        assert machine.used == 0


def test_a_model_works_on_the_gpu_of_its_rows():
    X = CASES["copies"][0]
    with emulation() as machine:
        with runtime.cupy().cuda.Device(1):
            rows = to_device(X)
        model = FLAME().fit(rows)
        assert np.array_equal(model.predict(X), to_host(model.cut("auto")))
        assert model.labels_.device.id == 1
        assert np.array_equal(model.set_params(backend="numpy").predict(X), to_host(model.cut("auto")))
        assert machine.device == 0


def test_large_memberships_are_put_together_on_the_host(cuda, monkeypatch):
    X, options = CASES["published"]
    expected = FLAME(**options, backend="cuda").fit(X := np.vstack([X, X[:9]]))
    monkeypatch.setattr(memberships, "_DEVICE_ENTRIES", 0)
    monkeypatch.setattr(array_ops.DeviceTable, "sum_duplicates", None)
    assert_same_model(FLAME(**options, backend="cuda").fit(X), expected)


def test_a_full_gpu_names_the_way_out():
    for allocations in (5, 40, 200, 600):
        with (
            emulation(allocations_left=allocations),
            pytest.raises(MemoryError, match=r'backend="cpu"|blocks'),
        ):
            FLAME(backend="cuda").fit(CASES["noise"][0])


def test_samples_stay_on_the_device():
    X = np.random.default_rng(0).random((3000, 40), np.float32)
    with emulation() as machine:
        data = open_data(to_device(X), backend="cuda", metric="cosine", sample_weight=np.arange(3000) % 7)
        machine.counts.clear()
        sample = data.sample(500, np.random.default_rng(0))
        assert machine.counts["downloads"] == 0
        chosen = data.choose_rows(500, np.random.default_rng(0))
        assert np.array_equal(sample.take(np.arange(500)), data.take(chosen))
        assert np.array_equal(sample.weights, data.weights[chosen])
        machine.counts.clear()
        KMeans(3, max_samples=1000, refine=False, random_state=0).fit(to_device(X))
        assert machine.counts["downloads_bytes"] < X[:1000].nbytes / 4
