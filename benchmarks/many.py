"""`fit_many` beside a loop over scikit-learn, Faiss and our own `fit`."""

import argparse
from pathlib import Path

import faiss
import numpy as np
import sklearn.cluster
from sklearn.base import clone

from benchmarks.common import best_time, describe_machine, make_rows, print_header, print_row, seconds
from gpuclust import FuzzyCMeans, KMeans, fit_many, metrics


def tables_of(count, n, d, k, kind, seed):
    return np.stack([make_rows(n, d, k, kind, seed=seed + number)[0] for number in range(count)])


def scikit_learn(tables, k):
    return [sklearn.cluster.KMeans(k, n_init=1, random_state=0).fit(X).cluster_centers_ for X in tables]


def faiss_codebooks(tables, k):
    """Faiss's own trainer of all codebooks, with its defaults."""
    count, n, d = tables.shape
    quantizer = faiss.ProductQuantizer(count * d, count, k.bit_length() - 1)
    quantizer.train(tables.transpose(1, 0, 2).reshape(n, -1))
    return faiss.vector_to_array(quantizer.centroids).reshape(count, k, d)


def sse(tables, centers):
    distances = (metrics.nearest_neighbors(own, 1, X)[0] for X, own in zip(tables, centers, strict=True))
    return sum(np.square(each, dtype=float).sum() for each in distances)


def compare(title, estimator, tables, peer=None, target=None, bounds_error=False):
    fit_many(estimator, tables[: max(2, 20_000 // len(tables[0]))])  # compiles
    ours, models = best_time(lambda: fit_many(estimator, tables), budget=2, most=5)
    loop = best_time(lambda: [clone(estimator).fit(X) for X in tables], budget=1, most=2)[0]
    cells = ["", "", ""]
    if peer:
        theirs, centers = best_time(lambda: peer(tables, estimator.n_clusters), budget=2, most=3)
        change = sum(model.inertia_ for model in models) / sse(tables, centers) - 1
        met = target and theirs / ours >= target and not (bounds_error and change > 0)
        verdict = f"{target}×: {'met' if met else 'missed'}" if target else ""
        cells = [f"{peer.__name__}: {theirs / ours:.3g}×", f"{100 * change:+.2f}%", verdict]
    print_row(title, seconds(ours), f"{loop / ours:.3g}×", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the folder that holds real/")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["tables", "codebooks"])
    arguments = parser.parse_args()
    describe_machine("scikit-learn", "faiss-cpu")
    print_header("Work", "fit_many", "Speed-up on our loop", "On the peer", "SSE against its", "Target")
    plain, seed = KMeans(8, refine=False, random_state=0), arguments.seed
    real = arguments.data and np.load(Path(arguments.data) / "real/banking77_minilm.npz")
    if arguments.only != "codebooks":
        for kind in ("separated", "overlapping", "uniform"):
            tables = tables_of(1000, 500, 16, 8, kind, seed)
            compare(f"1,000 {kind} tables of 500 × 16, k = 8, refine=False", plain, tables, scikit_learn, 5)
        tables = tables_of(200, 500, 16, 8, "overlapping", seed)
        compare("200 overlapping tables, default KMeans", KMeans(8, random_state=0), tables, scikit_learn)
        compare("The same, default FuzzyCMeans", FuzzyCMeans(8, random_state=0), tables)
        if real:
            groups = [real["X"][real["y"] == label].astype("float32") for label in range(77)]
            compare(
                "Banking77, 4 centres a class, refine=False",
                clone(plain).set_params(n_clusters=4),
                groups,
                scikit_learn,
            )
    if arguments.only != "tables":
        normal = np.random.default_rng(seed).standard_normal((32, 65_536, 4), np.float32)
        for name, options in (("25 plain iterations", {"refine": False, "max_iter": 25}), ("default", {})):
            codebook = KMeans(256, random_state=0, **options)
            compare(
                f"32 codebooks of 256, 65,536 × 4 normal, {name}", codebook, normal, faiss_codebooks, 2, True
            )
            if real:
                parts = real["X"][:, :128].astype("float32").reshape(-1, 32, 4).swapaxes(0, 1).copy()
                compare(f"32 codebooks of Banking77, 10,003 × 4, {name}", codebook, parts, faiss_codebooks)


if __name__ == "__main__":
    main()
