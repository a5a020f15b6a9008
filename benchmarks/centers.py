"""Default k-means on labelled sets, beside scikit-learn and bkmeans; and the memory that fits need."""

import argparse
from functools import partial

import bkmeans
import numpy as np
import pandas as pd
import sklearn.cluster
from scipy.spatial.distance import cdist

from benchmarks.common import (
    best_time,
    describe_machine,
    load_set,
    make_rows,
    peak_megabytes,
    print_header,
    print_row,
    seconds,
)
from gpuclust import FuzzyCMeans, KMeans, use_backend

SEEDS = 20


def finds_every_cluster(truth, centers):
    """Return whether true and found centres are each other's nearest, one to one."""
    distances = cdist(truth, centers)
    return len(set(distances.argmin(axis=0))) == len(set(distances.argmin(axis=1))) == len(truth)


def compare_on(data, name):
    X, labels = load_set(data, f"sipu/{name}")
    X, k = X.astype(np.float32), labels.max()
    truth = np.array([X[labels == label + 1].mean(axis=0) for label in range(k)])
    found = sum(
        finds_every_cluster(truth, KMeans(k, random_state=seed).fit(X).cluster_centers_)
        for seed in range(SEEDS)
    )
    ours, model = best_time(lambda: KMeans(k, random_state=0).fit(X))
    cells = []
    for make in (partial(sklearn.cluster.KMeans, n_init=10), bkmeans.BKMeans):
        time, peer = best_time(lambda make=make: make(n_clusters=k, random_state=0).fit(X))
        cells += [f"{time / ours:.3g}×", f"{100 * (model.inertia_ / peer.inertia_ - 1):+.2f}%"]
    print_row(name, f"{found} of {SEEDS}", seconds(ours), *cells)


def memory_of(title, model, X):
    model.fit(X[:20_000])
    peak = peak_megabytes(lambda: model.fit(X))
    outputs = sum(value.nbytes for value in vars(model).values() if isinstance(value, np.ndarray)) / 1e6
    allowance = (np.asarray(X).nbytes + 48 * len(X)) / 1e6 + 64
    print_row(title, f"{peak - outputs:.0f}", f"{allowance:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder that holds suite/sipu")
    data = parser.parse_args().data
    describe_machine("scikit-learn", "bkmeans")
    print_header(
        "Set",
        "Every cluster found",
        "Time",
        "Speed-up on `n_init=10`",
        "SSE against it",
        "Speed-up on bkmeans",
        "SSE against it",
    )
    for name in ("s1", "s3", "a1", "a3", "unbalance", "birch1"):
        compare_on(data, name)
    print_header("Fit", "MB beyond the outputs", "MB allowed")
    narrow, wide = make_rows(4_000_000, 2, 256)[0], make_rows(200_000, 128, 256)[0]
    memory_of("KMeans(256), 4M × 2", KMeans(256), narrow)
    memory_of("FuzzyCMeans(16), 4M × 2", FuzzyCMeans(16), narrow)
    memory_of("KMeans(256), 200,000 × 128", KMeans(256), wide)
    memory_of("the same, a frame, cosine", KMeans(256, metric="cosine"), pd.DataFrame(wide))
    memory_of("the same, float16", KMeans(256), wide.astype(np.float16))
    memory_of(
        "KMeans(16), 80,000 × 768, float16", KMeans(16), make_rows(80_000, 768, 16)[0].astype(np.float16)
    )
    memory_of("FuzzyCMeans(64), 200,000 × 128", FuzzyCMeans(64, max_iter=20), wide)


if __name__ == "__main__":
    with use_backend("cpu"):
        main()
