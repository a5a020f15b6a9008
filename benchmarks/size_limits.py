"""k-means with equal sizes: ``python -m benchmarks.avx2 size_limits [small] [large] [peer] [KIND ...]``.

"peer" needs k-means-constrained, and takes minutes.
"""

import sys
import time

import numpy as np

from benchmarks.common import (
    KINDS,
    best_time,
    describe_machine,
    make_rows,
    peak_megabytes,
    print_header,
    print_row,
    seconds,
)
from gpuclust import KMeans, use_backend

SMALL, LARGE = (30_000, 8, 50), (1_000_000, 8, 100)
SEEDS = range(5)


def rows_of(kind, n, d, k):
    """Add to the usual kinds "uneven": separate blobs whose sizes follow an exponential distribution."""
    if kind != "uneven":
        return make_rows(n, d, k, kind)[0]
    rng = np.random.default_rng(0)
    centers = rng.uniform(-10, 10, (k, d))[rng.choice(k, n, p=rng.dirichlet(np.ones(k)))]
    return (centers + rng.normal(size=(n, d))).astype(np.float32)


def equal_sizes(estimator, n, k, **options):
    return estimator(k, size_min=n // k, size_max=n // k, **options)


def checked_sse(model, X):
    """Return the SSE in float64, having checked the sizes."""
    assert (np.bincount(model.labels_) == len(X) // model.n_clusters).all()
    return np.square(X - model.cluster_centers_[model.labels_], dtype=np.float64).sum()


def small(kinds):
    n, _, k = SMALL
    print_header("30,000 × 8, k = 50", "Median time", "Longest", "Median SSE", "Greatest")
    for kind in kinds:
        X = rows_of(kind, *SMALL)
        models = [equal_sizes(KMeans, n, k, random_state=seed) for seed in SEEDS]
        times = [best_time(lambda model=model, X=X: model.fit(X), 0.3, 2)[0] for model in models]
        errors = [checked_sse(model, X) for model in models]
        cells = (
            seconds(np.median(times)),
            seconds(max(times)),
            f"{np.median(errors):.7g}",
            f"{max(errors):.7g}",
        )
        print_row(kind, *cells)


def peer(kinds):
    from k_means_constrained import KMeansConstrained

    n, _, k = SMALL
    print_header("k-means-constrained, one start", "Wall time", "CPU time", "Iterations", "SSE")
    for kind in kinds:
        X, wall, cpu = rows_of(kind, *SMALL), time.perf_counter(), time.process_time()
        model = equal_sizes(KMeansConstrained, n, k, n_init=1, random_state=0).fit(X)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print_row(kind, seconds(wall), seconds(cpu), model.n_iter_, f"{checked_sse(model, X):.7g}")


def large(kinds):
    n, _, k = LARGE
    print_header("1M × 8, k = 100", "Free", "Equal sizes", "Ratio", "SSE ÷ free", "Peak MB", "Allowed")
    for kind in kinds:
        X, free, limited = (
            rows_of(kind, *LARGE),
            KMeans(k, random_state=0),
            equal_sizes(KMeans, n, k, random_state=0),
        )
        peak = peak_megabytes(lambda X=X, model=limited: model.fit(X))
        times = [best_time(lambda X=X, model=model: model.fit(X), 2, 3)[0] for model in (free, limited)]
        allowed = (X.nbytes + 48 * n + limited.labels_.nbytes) / 1e6 + 64
        ratios = f"{times[1] / times[0]:.1f}×", f"{checked_sse(limited, X) / free.inertia_:.4f}"
        print_row(kind, *map(seconds, times), *ratios, f"{peak:.0f}", f"{allowed:.0f}")


def main(arguments):
    parts = [part for part in (small, large, peer) if part.__name__ in arguments] or [small, large]
    kinds = [kind for kind in (*KINDS, "uneven") if kind in arguments] or [*KINDS, "uneven"]
    describe_machine(*["k-means-constrained"] * (peer in parts))
    equal_sizes(KMeans, 100_000, 80).fit(rows_of("uniform", 100_000, 8, 80))  # loads the compiled loops
    for part in parts:
        part(kinds)


if __name__ == "__main__":
    with use_backend("cpu"):
        main(sys.argv[1:])
