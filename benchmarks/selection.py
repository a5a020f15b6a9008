"""Validity indices and BestK: whether the true k is found, and the speed beside scikit-learn.

Run as ``python -m benchmarks.selection [--data PATH] [PART ...]``. Each answer is checked before its timing.
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
import sklearn.cluster
import sklearn.metrics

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


PARTS = {part.__name__: part for part in (true_k, picks, memory, sweep)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default, all"
    )
    parser.add_argument(
        "--data", help="the folder that holds suite/sipu; without it, only generated sets are used"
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
