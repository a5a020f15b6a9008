"""What is timed. All rows are float32."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from benchmarks.common import make_rows
from benchmarks.gpu import peers
from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, datasets, metrics


@dataclass
class Case:
    name: str
    rows: Callable
    """Returns the host rows, and their labels."""
    ours: Callable
    """Takes rows and the settings, and returns numbers to check."""
    settings: dict = field(default_factory=dict)
    """With `steps`, one step is timed as well. `labels` is filled in."""
    peers: dict = field(default_factory=dict)
    pairs: float = 0
    """Distances in a call or a step, for the floor."""
    written: float = 0
    """Bytes of output, for the floor."""
    tolerance: float = 1e-4
    target: str = ""
    beside_cpu: bool = False


def lloyd(X, k, steps):
    model = KMeans(k, init=X[:k], max_iter=steps, tol=0).fit(X)
    if model.n_iter_ < steps and len(X) >= 10**6:
        raise RuntimeError("Lloyd's algorithm ended early, so the time of a step would be wrong.")
    return model.cluster_centers_


def fuzzy(X, k, steps, m):
    model = FuzzyCMeans(k, m=m, init=X[:k], max_iter=steps, tol=0, keep_memberships=False)
    return model.fit(X).cluster_centers_


def sweep(X, ks, starts):
    options = {"init": "random", "n_init": starts, "refine": False, "random_state": 0}
    return np.array([KMeans(k, **options).fit(X).inertia_ for k in ks])


ESTIMATORS = {
    "KMeans": lambda X, k: KMeans(k, random_state=0).fit(X).inertia_,
    "FuzzyCMeans": lambda X, k: FuzzyCMeans(k, random_state=0).fit(X).objective_,
    "FLAME": lambda X, k: FLAME(k).fit(X).density_,
    "BestK": lambda X, k: BestK(k_range=range(2, k + 3), random_state=0).fit(X).best_k_,
}


def center_cases(size):
    """`size(n)` gives the number of rows to use in place of n."""
    lloyd_peers = {
        "FlashLib": peers.flashlib_lloyd,
        "flash-kmeans": peers.flash_kmeans_lloyd,
        "cuML": peers.cuml_lloyd,
        "plain CuPy": peers.plain_lloyd,
    }
    narrow = "4× FlashLib, and half the floor's rate"
    for n, d, k, target in [
        (10**7, 2, 16, narrow),
        (10**7, 8, 64, narrow),
        (10**7, 16, 64, narrow),
        (10**6, 64, 64, "2× FlashLib"),
        (10**6, 128, 1024, "level with FlashLib"),
        (10**6, 768, 8, ""),
    ]:
        n = size(n)
        k = min(k, n // 8)
        # Uniform rows do not converge early.
        rows, settings = partial(make_rows, n, d, k, "uniform"), {"k": k, "steps": 16}
        yield Case(f"Lloyd, {n:,} × {d}, k = {k}", rows, lloyd, settings, lloyd_peers, n * k, 0, 0.02, target)
    for n, d, k, m in [(10**7, 2, 16, 2), (10**7, 16, 64, 2), (10**7, 8, 16, 1.5), (10**6, 64, 64, 2)]:
        n = size(n)
        yield Case(
            f"Fuzzy, {n:,} × {d}, k = {k}, m = {m}",
            partial(make_rows, n, d, k),
            fuzzy,
            {"k": k, "steps": 8, "m": m},
            {"plain CuPy": peers.plain_fuzzy},
            n * k,
            tolerance=0.01,
            target=f"{10 if d <= 16 else 3}× plain CuPy",
        )
    n = size(10**6)
    yield Case(
        f"Distances, {n:,} × 16 to 64 rows",
        partial(make_rows, n, 16, 8),
        lambda X, k: metrics.pairwise_distances(X, X[:k]),
        {"k": 64},
        {"plain CuPy": peers.plain_distances},
        64 * n,
        256 * n,
    )


def pair_cases(size):
    neighbor_peers = {
        "FlashLib": peers.flashlib_neighbors,
        "cuML": peers.cuml_neighbors,
        "plain CuPy": peers.plain_neighbors,
    }
    n = size(200_000)
    for d in (2, 64):
        yield Case(
            f"10 nearest neighbours, {n:,} × {d}",
            partial(make_rows, n, d, 16),
            lambda X, count: metrics.nearest_neighbors(X, count)[0],
            {"count": 10},
            neighbor_peers,
            n * n,
            target="2× the best exact peer",
        )
    for n, d, target in [(size(10**6), 2, "0.6 s"), (size(100_000), 64, "")]:
        yield Case(
            f"Silhouette, {n:,} × {d}",
            partial(make_rows, n, d, 16),
            metrics.silhouette_score,
            {"labels": None},
            {"cuML": peers.cuml_silhouette, "plain CuPy": peers.plain_silhouette},
            n * n,
            target=target,
        )
    n = size(200_000)
    yield Case(
        f"Dunn, {n:,} × 8", partial(make_rows, n, 8, 16), metrics.dunn_score, {"labels": None}, pairs=n * n
    )
    n = size(10**7)
    yield Case(
        f"Calinski-Harabasz, {n:,} × 8",
        partial(make_rows, n, 8, 16),
        metrics.calinski_harabasz_score,
        {"labels": None},
        {"plain CuPy": peers.plain_calinski_harabasz},
        n,
    )


def estimator_cases(size):
    def case(name, n, **details):
        rows = partial(make_rows, size(n), 2, 5)
        return Case(f"{name}, {size(n):,} × 2", rows, ESTIMATORS[name], {"k": 5}, tolerance=0.01, **details)

    for name in ESTIMATORS:
        yield case(name, 10_000, target="faster than the CPU, from the host", beside_cpu=True)
        yield case(name, 10**6, target="1 s" if name == "FLAME" else "", beside_cpu=True)

    def squares():
        X, labels = datasets.make_squares(size(1000), random_state=0)
        return X.astype(np.float32), labels

    ks, starts = (range(2, 16), 30) if size(1000) == 1000 else (range(2, 4), 2)
    name, settings = f"{len(ks) * starts} fits of {size(1000):,} rows", {"ks": ks, "starts": starts}
    yield Case(name, squares, sweep, settings, tolerance=0.01, target="0.1 s", beside_cpu=True)


def huge_cases(size):
    n = size(10**7)
    yield Case(
        f"FLAME, {n:,} × 2", partial(make_rows, n, 2, 5), ESTIMATORS["FLAME"], {"k": 5}, target="completes"
    )


PARTS = {"centers": center_cases, "pairs": pair_cases, "estimators": estimator_cases, "huge": huge_cases}
