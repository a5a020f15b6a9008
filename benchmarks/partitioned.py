"""k-means on a Dask array beside dask-ml, and fits on a memmap."""

import tempfile
from pathlib import Path

import dask.array as da
import dask_ml.cluster
import numpy as np
from distributed import Client, LocalCluster

from benchmarks.common import (
    best_time,
    describe_machine,
    make_rows,
    peak_megabytes,
    print_header,
    print_row,
    seconds,
)
from gpuclust import BestK, FuzzyCMeans, KMeans, metrics, use_backend

STEPS = 10


def compare_with_dask_ml(scheduler):
    X, _ = make_rows(2_000_000, 8, 32, "overlapping")
    rows = da.from_array(X, chunks=(250_000, 8)).persist()
    options = {"n_clusters": 32, "init": X[:32].copy(), "tol": 0, "max_iter": STEPS}
    KMeans(**options).fit(rows)
    ours, model = best_time(lambda: KMeans(**options).fit(rows), budget=2)
    theirs, peer = best_time(lambda: dask_ml.cluster.KMeans(**options).fit(rows), budget=2)
    np.testing.assert_allclose(
        model.cluster_centers_, KMeans(**options).fit(X).cluster_centers_, atol=1e-5, equal_nan=False
    )
    ours, theirs = ours / model.n_iter_, theirs / peer.n_iter_
    print_row(scheduler, seconds(ours), seconds(theirs), f"{theirs / ours:.3g}×")


def fit_memmap(folder):
    X = np.lib.format.open_memmap(Path(folder) / "rows.npy", "w+", np.float32, (16_000_000, 32))
    block, _ = make_rows(1_000_000, 32, 12)
    for seed, part in enumerate(X.reshape(16, -1, 32)):
        part[:] = block + np.random.default_rng(seed).normal(0, 0.1, (len(block), 1))
    model = KMeans(12, random_state=0)
    calls = {
        "KMeans(12).fit": lambda: model.fit(X),
        "predict": lambda: model.predict(X),
        "davies_bouldin_score": lambda: metrics.davies_bouldin_score(X, model.labels_),
        "FuzzyCMeans(12, keep_memberships=False).fit": lambda: FuzzyCMeans(12, keep_memberships=False).fit(X),
        "BestK().fit": lambda: BestK(random_state=0).fit(X),
    }
    print_header("On a 2,048 MB memmap, 16M × 32", "Time", "Peak MB", "File ÷ peak")
    for title, call in calls.items():
        peak = peak_megabytes(call)
        print_row(title, seconds(best_time(call)[0]), f"{peak:.0f}", f"{X.nbytes / 1e6 / peak:.1f}")


def main():
    describe_machine("dask", "dask-ml")
    print_header("2M × 8, k = 32, an iteration", "gpuclust", "dask-ml", "Speed-up")
    compare_with_dask_ml("threads")
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster),
    ):
        compare_with_dask_ml("two worker processes")
    with tempfile.TemporaryDirectory() as folder:
        fit_memmap(folder)


if __name__ == "__main__":
    with use_backend("cpu"):
        main()
