"""FLAME: agreement with the author's program, quality, speed and memory.

Run ``python -m benchmarks.flame --data PATH``, where PATH holds suite/, real/ and flame-reference/.
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import cKDTree
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from benchmarks.common import (
    best_time,
    describe_machine,
    load_set,
    print_header,
    print_row,
    seconds,
)
from gpuclust import FLAME
from gpuclust.metrics import nearest_neighbors

K = 10


def fifteen_blobs(n, d=2):
    return make_blobs(n, d, centers=15, center_box=(-40, 40) if d == 2 else (-10, 10), random_state=0)


def reference(data):
    folder = Path(data) / "flame-reference"
    X, kinds, theirs = (
        np.loadtxt(folder / f"{name}.txt") for name in ("points", "object_types", "memberships")
    )
    model = FLAME(None, backend="cpu").fit(X)
    same = np.array_equal(model.support_indices_, np.flatnonzero(kinds == 1))
    agreeing = np.sum(model.labels_ % (model.n_clusters_ + 1) == theirs.argmax(axis=1))
    print_header("Against the author's program", "Result", "Target")
    print_row(
        "Supporting objects", f"{model.n_clusters_}, {'the same' if same else 'DIFFERENT'}", "the same 8"
    )
    print_row("Rows with the same label", f"{agreeing} of {len(X)}", 498)


def suite_sets(data):
    for path in sorted(Path(data).glob("suite/*/*.data.gz")):
        X, y = load_set(data, f"{path.parent.name}/{path.name.removesuffix('.data.gz')}")
        if len(X) <= 10_000:
            yield X, y - 1


def real_sets(data):
    for path in sorted(Path(data).glob("real/*.npz")):
        with np.load(path) as arrays:
            yield arrays["X"].astype(np.float32), arrays["y"]


def quality(data):
    """Constants were chosen on the first, third, ... set of each kind by name, and not on the others."""
    from genieclust import Genie

    def scores(X, y):
        k = len(set(y[y >= 0]))
        told = FLAME(k, backend="cpu"), Genie(n_clusters=k), KMeans(k, n_init=10, random_state=0)
        untold = FLAME(backend="cpu"), HDBSCAN(min_cluster_size=15, copy=True)
        return [adjusted_rand_score(y[y >= 0], model.fit_predict(X)[y >= 0]) for model in told + untold]

    print_header("Mean ARI", "Sets", "FLAME told k", "Genie", "k-means", "FLAME not told", "HDBSCAN (15)")
    for kind, sets, targets in (("Suite", suite_sets, (0.8, 0.72)), ("Real", real_sets, (0.68, 0.62))):
        table = np.array([scores(X, y) for X, y in sets(data)])
        for title, part in (("choosing half", table[::2]), ("reporting half", table[1::2]), ("all", table)):
            print_row(f"{kind}, {title}", len(part), *(f"{mean:.3f}" for mean in part.mean(axis=0)))
        print_row("Target", "", targets[0], "", "", targets[1], "")


def plain_flame(X, most_updates=500):
    """Return the labels of the published algorithm, with SciPy and dense memberships."""
    distances, neighbors = (table[:, 1:] for table in cKDTree(X).query(X, K + 1, workers=-1))
    n, density = len(X), 1 / distances.mean(axis=1)
    supports = np.flatnonzero(density > density[neighbors].max(axis=1))
    outliers = (density < density[neighbors].min(axis=1)) & (density < density.mean() - 2 * density.std())
    fixed = np.zeros((n, len(supports) + 1))
    fixed[supports, np.arange(len(supports))] = fixed[outliers, -1] = 1
    free = ~fixed.any(axis=1, keepdims=True)
    weights = free * np.arange(K, 0, -1) / (K * (K + 1) / 2)
    steps = csr_array((weights.ravel(), neighbors.ravel(), np.arange(n + 1) * K), shape=(n, n))
    memberships = fixed
    for _ in range(most_updates):
        memberships = steps @ memberships + fixed
        if memberships.sum(axis=1).min() >= 1 - 1e-3:  # the shortfall bounds the error
            break
    return memberships.argmax(axis=1)


def small(_):
    X = fifteen_blobs(10_000)[0]
    plain, expected = best_time(lambda: plain_flame(X), most=1)
    print_header("10,000 × 2", "FLAME", "Plain SciPy", "Speed-up", "Target")
    for n_clusters in (None, "auto"):
        FLAME(n_clusters, backend="cpu").fit(X)
        ours, model = best_time(lambda n_clusters=n_clusters: FLAME(n_clusters, backend="cpu").fit(X))
        if n_clusters is None:
            assert np.mean(model.labels_ % (model.n_clusters_ + 1) == expected) > 0.998
        print_row(f"n_clusters={n_clusters!r}", seconds(ours), seconds(plain), f"{plain / ours:.0f}×", "30×")


def timed_fit(make, n, d, n_clusters):
    """Return the seconds of a fit and of the search alone, the peak gigabytes, and the clusters with ARI."""
    X, y = make(n, d)
    FLAME(n_clusters, backend="cpu").fit(X[:6000])
    fit, labels = best_time(lambda: FLAME(n_clusters, backend="cpu").fit(X).labels_)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts kilobytes
    found = f"{labels.max() + 1:,}"
    if y is not None and n_clusters is not None:
        found += f" (ARI {adjusted_rand_score(y, labels):.3f})"
    if d == 2:
        tree = cKDTree(X)
        return fit, best_time(lambda: tree.query(X, K + 1, workers=-1))[0], peak, found
    return fit, best_time(lambda: nearest_neighbors(X, K, backend="cpu"))[0], peak, found


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(timed_fit, *arguments).result()


def million(_, n_clusters="auto"):
    titles = "Clusters", "FLAME", "k-d tree query", "Ratio", "Peak memory", "Time over a tenth of the rows"
    print_header(f"1,000,000 × 2, n_clusters={n_clusters!r}", *titles)
    tenth = in_new_process(fifteen_blobs, 100_000, 2, n_clusters)[0]
    fit, query, peak, found = in_new_process(fifteen_blobs, 1_000_000, 2, n_clusters)
    figures = seconds(fit), seconds(query), f"{fit / query:.1f}×", f"{peak:.2f} GB", f"{fit / tenth:.1f}×"
    print_row("15 blobs", found, *figures)
    print_row("Target", "", "", "", "8×" if n_clusters else "15×", "4 GB", "15×")


def published(data):
    million(data, None)


def one_cloud(n, d):
    return np.random.default_rng(0).normal(size=(n, d)), None


def wide(_):
    print_header("200,000 × 8", "Clusters", "FLAME", "Our neighbour search", "Ratio", "Peak memory")
    for title, make, n_clusters in [
        ("15 blobs", fifteen_blobs, "auto"),
        ("One Gaussian", one_cloud, "auto"),
        ("One Gaussian, n_clusters=10", one_cloud, 10),
    ]:
        fit, search, peak, found = in_new_process(make, 200_000, 8, n_clusters)
        print_row(title, found, seconds(fit), seconds(search), f"{fit / search:.1f}×", f"{peak:.2f} GB")
    print_row("Target", "", "", "", "3×", "2 GB")


PARTS = {part.__name__: part for part in (reference, quality, small, million, published, wide)}
NEED_DATA = ("reference", "quality")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the folder of suite/, real/ and flame-reference/")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default, all that the data allows")
    options = parser.parse_args()
    parts = options.parts or [name for name in PARTS if options.data or name not in NEED_DATA]
    if not options.data and set(parts) & set(NEED_DATA):
        parser.error(f"{' and '.join(NEED_DATA)} need --data")
    describe_machine("scipy", "scikit-learn")
    for name in parts:
        PARTS[name](options.data)


if __name__ == "__main__":
    main()
