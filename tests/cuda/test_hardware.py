"""Device input at each width of row, and what only a real GPU can show."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import gpuclust
from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, metrics
from gpuclust.backends.arrays import to_host
from gpuclust.backends.cuda import runtime
from tests.emulator import emulation, to_device
from tests.helpers import assert_close, blobs

X, LABELS = blobs(5000, 3, 4, spread=0.3, dtype="float32")


def check_every_feature(n, d, dtype):
    rows, labels = blobs(n, d, 3, spread=0.2, seed=3, dtype=dtype)

    def answers(rows, labels):
        fuzzy = FuzzyCMeans(3, random_state=0).fit(rows)
        flame = FLAME(3).fit(rows)
        return [
            KMeans(3, metric="cosine", random_state=0).fit(rows).transform(rows),
            *(fuzzy.memberships_, flame.labels_, flame.predict(rows[:50])),
            BestK(k_range=[2, 3, 4], random_state=0).fit(rows).labels_,
            metrics.nearest_neighbors(rows, 5)[0],
            metrics.nearest_neighbors(rows, 70, metric="manhattan")[0],
            metrics.silhouette_samples(rows, labels),
            *(
                score(rows, labels)
                for score in (metrics.dunn_score, metrics.sv_score, metrics.score_function)
            ),
            metrics.partition_entropy(fuzzy.memberships_),
            metrics.xie_beni_score(rows, fuzzy.memberships_, fuzzy.cluster_centers_),
        ]

    with gpuclust.use_backend("numpy"):
        expected = answers(rows, labels)
    for found, wanted in zip(answers(to_device(rows), to_device(labels)), expected, strict=True):
        assert_close(to_host(found), wanted, 1e-3, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [2, 7, 35])
def test_every_feature_on_device_input(cuda, d, dtype):
    check_every_feature(300 if cuda else 1500, d, dtype)


@pytest.mark.parametrize("d", [2, 18])
def test_no_race_or_overrun_under_the_sanitizer_of_the_emulator(d):
    with emulation(sanitize=True):
        check_every_feature(270, d, "float32")


def test_work_is_ordered_on_the_current_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        rows = cupy.asarray(X)
        for _ in range(200):
            rows = -rows
        labels = KMeans(4, random_state=0).fit(rows).labels_
        assert isinstance(labels, cupy.ndarray)
        assert adjusted_rand_score(labels.get(), LABELS) == 1


def test_rows_stream_under_a_limit_on_the_pool(cupy):
    rows, pool = blobs(500_000, 16, 4, dtype="float32")[0], cupy.get_default_memory_pool()
    resident = KMeans(4, init=rows[:4], max_iter=3, backend="cuda").fit(rows)
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + rows.nbytes // 2)
    try:
        streamed = KMeans(4, init=rows[:4], max_iter=3, backend="cuda").fit(rows)
    finally:
        pool.set_limit(size=0)
    assert np.array_equal(streamed.cluster_centers_, resident.cluster_centers_)


def test_a_forked_child_is_told_why_it_has_no_gpu(cupy):
    code = """
import multiprocessing, numpy as np, gpuclust
from gpuclust.backends.cuda.device import unusable_reason
gpuclust.KMeans(2, backend="cuda").fit(np.eye(4))
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(unusable_reason))
"""
    assert "forked" in subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)


@pytest.mark.large
@pytest.mark.parametrize(("d", "dtype"), [(1, "float32"), (16, "float32"), (100, "uint8")])
def test_more_than_two_billion_values_on_the_device(cupy, d, dtype):
    n = 2**31 // d + 1000
    if runtime.free_bytes() < 16 * n + 6 * n * d:
        pytest.skip("needs a GPU with more memory")
    rows = cupy.zeros((n, d), dtype)
    rows[-500:] = 2
    start = np.repeat([[0.5], [1.5]], d, axis=1)
    hard = KMeans(2, init=start).fit(rows)
    assert np.array_equal(hard.cluster_centers_, np.repeat([[0], [2]], d, axis=1))
    assert int(hard.labels_.sum()) == int(hard.labels_[-500:].sum()) == 500
    del hard
    fuzzy = FuzzyCMeans(2, m=2, init=start.round(), keep_memberships=False).fit(rows)
    assert_close(fuzzy.cluster_centers_, start.round(), 0, 1e-6)
