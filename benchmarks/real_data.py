"""Sparse rows, missing cells and batches, beside scikit-learn: ``python -m benchmarks.avx2 real_data PART``.

``--data FOLDER`` adds AG News and the yeast genes, from ``FOLDER/awkward``.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn import cluster
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import adjusted_rand_score

from benchmarks.common import (
    best_time,
    describe_machine,
    make_rows,
    peak_megabytes,
    print_header,
    print_row,
    seconds,
)
from gpuclust import FuzzyCMeans, KMeans, metrics

SEEDS = range(3)


def make_text(n, d, k, words, seed=0):
    """Return float32 TF-IDF rows. Half of a row's words follow Zipf's law in its topic's own order."""
    rng = np.random.default_rng(seed)
    orders, parts = np.array([rng.permutation(d) for _ in range(k + 1)], np.int32), []
    for labels in np.array_split(rng.integers(k, size=n), 1 + n // 50_000):
        shape = len(labels), words
        ranks = (float(d) ** rng.random(shape)).astype(int) - 1
        columns = orders[np.where(rng.random(shape) < 0.5, labels[:, None], k), ranks].ravel()
        rows = np.arange(len(labels), dtype=np.int32).repeat(words)
        parts.append(sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), (len(labels), d)))
    return TfidfTransformer(sublinear_tf=True).fit_transform(sparse.vstack(parts, "csr")).astype(np.float32)


def text_cases(data):
    if data:
        rows = sparse.load_npz(Path(data) / "awkward" / "agnews_tfidf.npz")
        yield from (("AG News", rows, k) for k in (4, 20, 100))
    yield "topics", make_text(100_000, 50_000, 20, 60), 20


def size_of(rows):
    return f"{rows.shape[0]:,} × {rows.shape[1]:,}"


def step_time(make, rows, budget=1.0):
    """Return the seconds that a fit of up to 21 iterations takes for each one after the first."""
    for steps in (1, 21):  # these compile
        make(steps).fit(rows)
    (short, _), (long, model) = (best_time(lambda n=n: make(n).fit(rows), budget, 15) for n in (1, 21))
    return (long - short) / (model.n_iter_ - 1)


def sparse_step(data):
    print_header("Rows", "Shape", "k", "Iteration", "scikit-learn", "Ratio")
    for name, rows, k in text_cases(data):
        options = {"init": rows[np.random.default_rng(0).choice(rows.shape[0], k, replace=False)].toarray()}
        ours, theirs = (
            step_time(lambda n, kind=kind, k=k, o=options: kind(k, max_iter=n, tol=0, **o), rows)
            for kind in (KMeans, cluster.KMeans)
        )
        print_row(name, size_of(rows), k, seconds(ours), seconds(theirs), f"{theirs / ours:.1f}")


def sparse_fit(data):
    print_header(
        "Rows", "k", "Default fit", "scikit-learn, `n_init=10`", "Ratio", "Highest SSE over its lowest"
    )
    for name, rows, k in text_cases(data):
        KMeans(k).fit(rows)
        ours, theirs = (
            [best_time(partial(kind(k, random_state=s, **more).fit, rows), most=1) for s in SEEDS]
            for kind, more in ((KMeans, {}), (cluster.KMeans, {"n_init": 10}))
        )
        times = [np.mean([took for took, _ in fits]) for fits in (ours, theirs)]
        errors = [[metrics.sse(rows, model.labels_) for _, model in fits] for fits in (ours, theirs)]
        print_row(
            name,
            k,
            *map(seconds, times),
            f"{times[1] / times[0]:.1f}",
            f"{max(errors[0]) / min(errors[1]):.4f}",
        )
    if data:
        file = Path(data) / "awkward" / "agnews_tfidf.npz"
        rows, truth = sparse.load_npz(file), np.load(file)["y"]
        for metric in ("cosine", "euclidean"):
            fits = (KMeans(4, metric=metric, random_state=seed).fit_predict(rows) for seed in range(10))
            print(f"AG News, {metric}: mean ARI {np.mean([adjusted_rand_score(truth, y) for y in fits]):.3f}")


def million(_):
    rows = make_text(1_000_000, 100_000, 100, 55)
    given = (rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes) / 1e6
    print(f"{size_of(rows)}, {rows.nnz / rows.shape[0]:.0f} entries a row, {given:.0f} MB")
    KMeans(100, metric="cosine").fit(rows[:8_000, :2_000] + sparse.eye_array(8_000, 2_000, dtype=np.float32))
    print_header("Metric", "Default fit, k = 100", "Peak beside the rows", "With them")
    for metric in ("euclidean", "cosine"):
        start = time.perf_counter()
        peak = peak_megabytes(lambda metric=metric: KMeans(100, metric=metric, random_state=0).fit(rows))
        print_row(metric, seconds(time.perf_counter() - start), f"{peak:.0f} MB", f"{peak + given:.0f} MB")


def gapped(data):
    print_header("Shape", "k", "Method", "Complete", "20% missing", "Ratio")
    for n, d, k in (
        (1_000_000, 4, 16),
        (500_000, 12, 9),
        (200_000, 32, 64),
        (50_000, 128, 32),
        (3_000, 17, 16),
    ):
        whole = make_rows(n, d, k, "overlapping")[0]
        holed = whole.copy()
        holed[:, 1:][np.random.default_rng(1).random((n, d - 1)) < 0.2 * d / (d - 1)] = np.nan
        for kind, more in ((KMeans, {}), (FuzzyCMeans, {"m": 1.2})):
            options = {"n_clusters": k, "init": whole[:k], "tol": 0, "nan_policy": "omit", **more}
            times = [
                step_time(lambda steps, kind=kind, o=options: kind(max_iter=steps, **o), rows, 0.4)
                for rows in (whole, holed)
            ]
            print_row(size_of(whole), k, kind.__name__, *map(seconds, times), f"{times[1] / times[0]:.2f}")
    if data:
        genes = np.load(Path(data) / "awkward" / "yeast_cdc28.npz")["X"]
        for kind in (KMeans, FuzzyCMeans):
            model = kind(16, metric="correlation", nan_policy="omit", random_state=0)
            took, labels = best_time(lambda model=model: model.fit_predict(genes))
            print(f"Yeast, {kind.__name__}: {np.sum(labels >= 0):,} genes clustered in {seconds(took)}")


def batches(_):
    print_header(
        "Rows", "d", "k", "SSE over one fit's", "MiniBatchKMeans", "Rows a second", "MiniBatchKMeans", "Ratio"
    )
    cases = ("separated", 2, 15), ("separated", 16, 20), ("overlapping", 8, 50), ("overlapping", 32, 50)
    for kind, d, k in (*cases, ("separated", 128, 100), ("uniform", 8, 64)):
        rows = make_rows(300_000, d, k, kind)[0]
        least = KMeans(k, random_state=0).fit(rows).inertia_

        def stream(model, rows=rows):
            for batch in np.split(rows, 300):
                model.partial_fit(batch)
            return model

        stream(KMeans(k))
        errors, speeds = [], []
        for estimator in (KMeans, cluster.MiniBatchKMeans):
            runs = [best_time(partial(stream, estimator(k, random_state=seed)), most=1) for seed in SEEDS]
            errors.append(f"{np.mean([-model.score(rows) for _, model in runs]) / least:.3f}")
            speeds.append(len(rows) / min(took for took, _ in runs))
        print_row(kind, d, k, *errors, *(f"{speed:,.0f}" for speed in speeds), f"{speeds[0] / speeds[1]:.1f}")


PARTS = {part.__name__: part for part in (sparse_step, sparse_fit, million, gapped, batches)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--data", help="the folder that holds awkward/")
    arguments = parser.parse_args()
    describe_machine("scikit-learn")
    for part in arguments.parts:
        PARTS[part](arguments.data)
