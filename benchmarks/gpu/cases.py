"""What is timed, and against which target. All rows are float32.

Each group takes `size`, where ``size(n)`` is the number of rows to use in place of n. A case names only the
baselines that take seconds at its size.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.common import make_rows
from benchmarks.gpu import peers
from benchmarks.gpu.targets import Target
from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, datasets, fit_many, metrics
from gpuclust.backends.arrays import to_host

NARROW = [(10**7, 2, 16), (10**7, 8, 64), (10**7, 16, 64)]
WIDE = [(10**6, 64, 64), (10**6, 128, 1024), (500_000, 768, 4096)]
LLOYD_PEERS = {
    "FlashLib": peers.flashlib_lloyd,
    "flash-kmeans": peers.flash_kmeans_lloyd,
    "cuML": peers.cuml_lloyd,
    "plain CuPy": peers.plain_lloyd,
}


def as_it_is(X, result):
    return result


@dataclass
class Case:
    name: str
    shape: tuple
    """The arguments of `make`."""
    ours: Callable
    """Takes rows and the settings."""
    settings: dict = field(default_factory=dict)
    """With `steps`, one step is timed as well. `labels` is filled in."""
    peers: dict = field(default_factory=dict)
    target: Target | None = None
    answer: Callable = as_it_is
    """Takes the host rows and anyone's result, and returns the numbers to compare. It is not timed."""
    make: Callable = make_rows
    """Returns the host rows, and their labels."""
    pairs: float = 0
    """Distances in a call or a step, for the floor."""
    written: float = 0
    """Bytes of output, for the floor."""
    checked_with: dict = field(default_factory=dict)
    """Settings that keep the comparison with the CPU short."""
    checked_by: Callable | None = None
    """What that comparison uses in place of `answer`."""
    tolerance: float = 1e-4
    beside_cpu: bool = False
    slow: bool = False
    """Whether it may overrun, and so comes after the other cases with a target."""


def centers_of(X, result):
    return getattr(result, "cluster_centers_", result)


def sse_of(X, result):
    distances = metrics.nearest_neighbors(to_host(centers_of(X, result)), 1, queries=X)[0]
    return np.square(distances, dtype=float).sum()


def first_rows(X, result):
    return result[:10_000]


def lloyd(X, k, steps):
    model = KMeans(k, init=X[:k], max_iter=steps, tol=0).fit(X)
    if model.n_iter_ < steps and len(X) >= 100_000:
        raise RuntimeError("Lloyd's algorithm ended early, so the time of a step would be wrong.")
    return model


def fuzzy(X, k, steps, m):
    model = FuzzyCMeans(k, m=m, init=X[:k], max_iter=steps, tol=0, keep_memberships=False)
    return model.fit(X).cluster_centers_


def neighbors(X, count):
    return metrics.nearest_neighbors(X, count)[0]


def sweep(X, ks, starts):
    options = {"init": "random", "n_init": starts, "refine": False, "random_state": 0}
    return np.array([KMeans(k, **options).fit(X).inertia_ for k in ks])


def make_squares(n):
    X, labels = datasets.make_squares(n, random_state=0)
    return X.astype(np.float32), labels


ESTIMATORS = {
    "KMeans": lambda X: KMeans(5, random_state=0).fit(X).inertia_,
    "FuzzyCMeans": lambda X: FuzzyCMeans(5, random_state=0).fit(X).objective_,
    "FLAME": lambda X: FLAME().fit(X).density_,
    "BestK": lambda X: BestK(k_range=range(2, 8), random_state=0).fit(X).best_k_,
}


def lloyd_case(n, d, k, target):
    k = min(k, n // 8)
    return Case(
        f"Lloyd, {n:,} × {d}, k = {k:,}",
        (n, d, 1, "uniform"),  # uniform rows do not converge early
        lloyd,
        {"k": k, "steps": 8 if k <= 64 else 4},
        LLOYD_PEERS,
        target,
        centers_of,
        pairs=n * k,
        checked_with={"steps": 2},
        checked_by=sse_of,  # among a few rows, one near-tie moves a centre far
        tolerance=1e-3,
    )


def center_cases(size):
    for n, d, k in NARROW:
        yield lloyd_case(size(n), d, k, Target(times=4, rivals=("FlashLib",), share_of_floor=0.5))
    for n, d, k in WIDE:
        yield lloyd_case(size(n), d, k, Target(times=2, rivals=("FlashLib",)))
    yield lloyd_case(size(500_000), 768, 8, None)
    for n, d, k, m in [(10**7, 2, 16, 2), (10**7, 16, 64, 2), (10**7, 8, 16, 1.5), (10**6, 64, 64, 2)]:
        n = size(n)
        yield Case(
            f"Fuzzy, {n:,} × {d}, k = {k}, m = {m}",
            (n, d, k, "overlapping"),
            fuzzy,
            {"k": k, "steps": 4, "m": m},
            {"plain CuPy": peers.plain_fuzzy},
            Target(times=10 if d <= 16 else 3, rivals=("plain CuPy",)),
            pairs=n * k,
            tolerance=0.01,
        )
    n = size(10**6)
    yield Case(
        f"Distances, {n:,} × 16 to 64 rows",
        (n, 16, 8),
        lambda X, k: metrics.pairwise_distances(X, X[:k]),
        {"k": 64},
        {"plain CuPy": peers.plain_distances},
        answer=first_rows,
        pairs=64 * n,
        written=256 * n,
    )


def neighbor_case(n, d, baselines, target=None):
    name = f"10 nearest neighbours, {n:,} × {d}"
    return Case(name, (n, d, 16), neighbors, {"count": 10}, baselines, target, pairs=n * n)


def index_case(index, n, d, baselines, target=None, all_pairs=True):
    name, pairs = f"{index.__name__}, {n:,} × {d}", n * n if all_pairs else n
    return Case(name, (n, d, 16), index, {"labels": None}, baselines, target, pairs=pairs)


def pair_cases(size):
    brute = {"FlashLib": peers.flashlib_neighbors, "cuML": peers.cuml_neighbors}
    for d, rivals in [(2, {**brute, "CuPy's KDTree": peers.tree_neighbors}), (64, brute)]:
        yield neighbor_case(size(200_000), d, rivals, Target(times=2, rivals=tuple(rivals)))
    yield neighbor_case(size(20_000), 16, {**brute, "plain CuPy": peers.plain_neighbors})
    yield index_case(metrics.silhouette_score, size(10**6), 2, {}, Target(seconds=0.4))
    silhouettes = {"cuML": peers.cuml_silhouette, "plain CuPy": peers.plain_silhouette}
    yield index_case(metrics.silhouette_score, size(50_000), 64, silhouettes)
    yield index_case(metrics.dunn_score, size(200_000), 8, {})
    plain = {"plain CuPy": peers.plain_calinski_harabasz}
    yield index_case(metrics.calinski_harabasz_score, size(10**7), 8, plain, all_pairs=False)


def estimator_case(name, n, d, **details):
    return Case(f"{name}, {n:,} × {d}", (n, d, 5), ESTIMATORS[name], tolerance=0.01, **details)


def default_kmeans_case(n, d, k):
    slow, k = k > 64, min(k, n // 32)
    return Case(
        f"Default KMeans, {n:,} × {d}, k = {k:,}",
        (n, d, k, "overlapping"),
        lambda X, k: KMeans(k, random_state=0).fit(X),
        {"k": k},
        {"FlashLib": partial(peers.flashlib_lloyd, steps=25)},
        Target(times=1, rivals=("FlashLib",), lower_sse=True),
        sse_of,
        checked_with={"k": min(k, 8)},
        tolerance=0.01,
        slow=slow,
    )


def many_tables(X, k, rows):
    tables = X[: len(X) // rows * rows].reshape(-1, rows, X.shape[1])
    models = fit_many(KMeans(k, init="random", n_init=1, max_iter=25, refine=False, random_state=0), tables)
    return np.array([model.cluster_centers_ for model in models])


def sse_of_tables(X, centers):
    tables = np.array_split(X, len(centers))[:20]
    return sum(
        cdist(*pair, "sqeuclidean").min(axis=1).sum() for pair in zip(tables, to_host(centers), strict=False)
    )


def estimator_cases(size):
    count = min(size(10**6) // 100, 1000)
    rows = size(10**6) // count
    yield Case(
        f"fit_many, {count:,} tables of {rows:,} × 16, k = 8",
        (count * rows, 16, 8, "overlapping"),
        many_tables,
        {"k": 8, "rows": rows},
        {"flash-kmeans": peers.flash_kmeans_tables},
        Target(times=2, rivals=("flash-kmeans",)),
        sse_of_tables,
        tolerance=0.01,
        beside_cpu=True,
    )
    ks, starts = (range(2, 16), 30) if size(1000) == 1000 else (range(2, 4), 2)
    yield Case(
        f"{len(ks) * starts} fits of {size(1000):,} rows",
        (size(1000),),
        sweep,
        {"ks": ks, "starts": starts},
        target=Target(seconds=0.1),
        make=make_squares,
        tolerance=0.01,
        beside_cpu=True,
    )
    for name in ESTIMATORS:
        target = Target(seconds=0.3) if name == "FLAME" else None
        yield estimator_case(name, size(10**6), 2, target=target, beside_cpu=True)
        yield estimator_case(name, size(10_000), 2, beside_cpu=True)
    for n, d, k in NARROW + WIDE:
        yield default_kmeans_case(size(n), d, k)


def huge_cases(size):
    yield estimator_case("FLAME", size(10**7), 2, target=Target(seconds=3))
    yield estimator_case("FLAME", size(10**6), 384, target=Target(seconds=5))


GROUPS = {"centers": center_cases, "pairs": pair_cases, "estimators": estimator_cases, "huge": huge_cases}
