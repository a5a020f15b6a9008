"""Validity indices and BestK: whether the true k is found, and the speed beside scikit-learn.

Run as ``python -m benchmarks.selection [--data PATH] [PART ...]``. Each answer is checked before its timing.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import sklearn.cluster
import sklearn.metrics
from sklearn.datasets import make_blobs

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
from gpuclust import BestK, FuzzyCMeans, KMeans, datasets, metrics
from gpuclust.algorithms.indices.partitions import Need

SIPU = ("s1", "s3", "a1", "a3", "r15", "unbalance", "birch1")
# The real sets in order of their features, dealt alternately. The vote was chosen on the first half only.
HALVES = {
    "choosing": ("mnist5k_umap2", "penguins", "wine", "digits", "banking77_minilm"),
    "reporting": ("iris", "cytometry", "pbmc700_pca50", "agnews_lsa100", "mnist5k"),
}
SEEDS = 5


def verdict(met):
    return "met" if met else "MISSED"


def true_k(options):
    """BestK() with no arguments, on sets whose k is known."""
    sets = {
        f"make_squares({n:,})": partial(datasets.make_squares, n, random_state=0)
        for n in (10**3, 10**4, 10**6)
    }
    if options.data:
        sets |= {name: partial(load_set, options.data, f"sipu/{name}") for name in SIPU}
    BestK().fit(datasets.make_squares(6000)[0])  # loads the compiled loops
    print_header("Set", "Rows", "True k", "Found", "Structure", "Values of k tried", "Time", "Target")
    for name, load in sets.items():
        X, y = load()
        start = time.perf_counter()
        found = BestK(random_state=options.seed, backend=options.backend).fit(X)
        took, k = seconds(time.perf_counter() - start), len(np.unique(y))
        tried = len(found.scores_["k"])
        print_row(
            name,
            f"{len(X):,}",
            k,
            found.best_k_,
            found.has_structure_,
            tried,
            took,
            verdict(found.best_k_ == k),
        )


def real(options):
    """The adjusted Rand index of BestK().labels_ on the labelled rows of real sets: the mean of 5 seeds."""
    if not options.data:
        print("Needs --data.")
        return
    print_header("Set", "Half", "Shape", "Classes", "Found", "Structure", "ARI", "ARI of KMeans, told k")
    means = {}
    for half, names in HALVES.items():
        for name in names:
            stored = np.load(Path(options.data) / "real" / f"{name}.npz")
            X, y = stored["X"].astype(np.float32), stored["y"]
            k, seeds = y.max() + 1, range(options.seed, options.seed + SEEDS)
            found, told = (
                [kind(random_state=seed, backend=options.backend).fit(X) for seed in seeds]
                for kind in (BestK, partial(KMeans, k))
            )
            means[name] = [
                np.mean([sklearn.metrics.adjusted_rand_score(y[y >= 0], fit.labels_[y >= 0]) for fit in fits])
                for fits in (found, told)
            ]
            ks = sorted(search.best_k_ for search in found)
            print_row(
                name,
                half,
                "{:,} × {:,}".format(*X.shape),
                k,
                ks[0] if ks[0] == ks[-1] else f"{ks[0]} to {ks[-1]}",
                f"{sum(search.has_structure_ for search in found)} of {SEEDS}",
                *(f"{value:.3f}" for value in means[name]),
            )
    for half, names in (*HALVES.items(), ("both", means)):
        ari, told = np.mean([means[name] for name in names], axis=0)
        goal = f" (0.60: {verdict(ari >= 0.6)})" if half == "both" else ""
        print_row("Mean", half, "", "", "", "", f"{ari:.3f}{goal}", f"{told:.3f}")


def yeast(options):
    """FuzzyCMeans(16, metric="correlation") on the yeast cell cycle, and with each gene's times shuffled."""
    if not options.data:
        print("Needs --data.")
        return
    X = np.load(Path(options.data) / "awkward" / "yeast_cdc28.npz")["X"]
    # Keep the genes that lack under a quarter of their times, and fill each gap with the gene's own mean.
    X = X[np.isnan(X).mean(axis=1) < 0.25]
    X = np.where(np.isnan(X), np.nanmean(X, axis=1, keepdims=True), X)
    shuffled = np.random.default_rng(options.seed).permuted(X, axis=1)
    common = {"metric": "correlation", "random_state": options.seed, "backend": options.backend}
    print_header("Times", "Genes", "m", "Members above 0.5", "Warning", "BestK's structure", "Target")
    for name, rows in {"as measured": X, "shuffled": shuffled}.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = FuzzyCMeans(16, **common).fit(rows)
        members, warned = (
            sum(map(len, model.members(0.5))),
            any("no clusters" in str(w.message) for w in caught),
        )
        goal, met = ("1,600", members >= 1600) if rows is X else ("under 5%", members < 0.05 * len(X))
        structure = BestK(KMeans(**common)).fit(rows).has_structure_
        said = "no clusters" if warned else "none"
        print_row(name, f"{len(X):,}", model.m_, f"{members:,}", said, structure, f"{goal}: {verdict(met)}")


def cost(options):
    """Searches of wide rows, and a long sweep, on 20 separate clusters."""
    print_header("Shape", "k_range", "Found", "Values of k tried", "Time", "Target")
    for n, d, ks, most in ((10_000, 384, None, 7.7), (500, 20_000, None, 4), (5000, 8, range(2, 501), 9)):
        X, _ = make_blobs(n, d, centers=20, random_state=options.seed)
        search = partial(BestK, random_state=options.seed, backend=options.backend)
        search(k_range=None if ks is None else ks[:40]).fit(X)  # loads the compiled loops
        took, found = best_time(partial(search(k_range=ks).fit, X), budget=3)
        assert found.best_k_ == 20
        tried, goal = len(found.scores_["k"]), f"{most} s: {verdict(took <= most)}"
        print_row(f"{n:,} × {d:,}", ks or "", found.best_k_, tried, seconds(took), goal)


def picks(options):
    """The k from 2 to 15 that each index and each traditional pick chooses on every generator."""
    fuzzy = [name for name, index in metrics.INDICES.items() if Need.MEMBERSHIPS in index.needs]
    hard = [name for name in metrics.INDICES if name not in fuzzy]
    search = partial(BestK, k_range=range(2, 16), random_state=options.seed, backend=options.backend)
    columns = {}
    for name in datasets.__all__:
        X, y = getattr(datasets, name)(1000, random_state=options.seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The best k is")
            by_hard, by_fuzzy = search(indices=hard).fit(X), search(FuzzyCMeans(), indices=fuzzy).fit(X)
        columns[name.removeprefix("make_")] = {
            "true k": y.max() + 1,
            **by_hard.suggestions_,
            **{index: by_fuzzy.suggestions_[index] for index in fuzzy},
            "gap, from k = 1": search(index="gap", k_range=range(1, 16)).fit(X).best_k_,
            "has_structure_": by_hard.has_structure_,
        }
    print_header("Pick", *columns)
    for row in columns["squares"]:
        print_row(row, *(column[row] for column in columns.values()))


def memory(options):
    """What the exact silhouette of 200,000 rows holds beside the data."""
    print_header("Shape", "k", "Time", "Peak memory", "Target")
    for k in (5, 5000):
        X, labels = make_rows(200_000, 2, k, dtype="float64", seed=options.seed)
        score = partial(metrics.silhouette_score, X, labels, backend=options.backend)
        score(sample_size=10_000)  # loads the compiled loops
        start = time.perf_counter()
        peak = peak_megabytes(score)
        print_row(
            "200,000 × 2",
            k,
            seconds(time.perf_counter() - start),
            f"{peak:.0f} MB",
            f"300 MB: {verdict(peak < 300)}",
        )


def scikit_learn_sweep(X, seed):
    """Return the k that Davies-Bouldin and the silhouette choose in the loop that a user would write."""
    scores = {}
    for k in range(2, 16):
        labels = sklearn.cluster.KMeans(k, init="random", n_init=30, random_state=seed).fit_predict(X)
        scores[k] = (
            sklearn.metrics.davies_bouldin_score(X, labels),
            sklearn.metrics.silhouette_score(X, labels),
        )
    return min(scores, key=lambda k: scores[k][0]), max(scores, key=lambda k: scores[k][1])


def sweep(options):
    """The thesis's sweep: 30 runs at each k from 2 to 15, with silhouette and Davies-Bouldin."""
    search = BestK(
        KMeans(init="random", n_init=30, refine=False, objective="weighted_inertia"),
        k_range=range(2, 16),
        index="davies_bouldin",
        indices=["silhouette"],
        random_state=options.seed,
        backend=options.backend,
    )
    print_header("Rows", "gpuclust", "scikit-learn", "Speed-up", "Target")
    for n, target in ((1000, None), (10_000, 10)):
        X, _ = datasets.make_squares(n, random_state=options.seed)
        chosen = search.fit(X).suggestions_
        theirs, expected = best_time(partial(scikit_learn_sweep, X, options.seed))
        assert (chosen["davies_bouldin"], chosen["silhouette"]) == expected == (5, 5)
        took = best_time(partial(search.fit, X), budget=1)[0]
        goal = f"{target}×: {verdict(theirs / took >= target)}" if target else ""
        print_row(f"{n:,}", seconds(took), seconds(theirs), f"{theirs / took:.1f}×", goal)


PARTS = {part.__name__: part for part in (true_k, real, yeast, cost, picks, memory, sweep)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default, all"
    )
    parser.add_argument(
        "--data",
        help="the folder that holds suite/, real/ and awkward/; without it, only generated sets are used",
    )
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    describe_machine("scikit-learn")
    for name in options.parts or PARTS:
        print(f"\n## {PARTS[name].__doc__}")
        PARTS[name](options)


if __name__ == "__main__":
    main()
