"""Time and memory of every public computation at a usual size and at ten times it."""

import inspect
import warnings
from functools import partial

from benchmarks.common import (
    best_time,
    describe_machine,
    make_rows,
    peak_megabytes,
    print_header,
    print_row,
    seconds,
)
from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, datasets, metrics, use_backend

ALL_PAIRS = (
    "silhouette_score",
    "silhouette_samples",
    "dunn_score",
    "dbcv_score",
    "cs_score",
    "cop_score",
    "fuzzy_silhouette_score",
)


def calls(n):
    """Return each call by name. All-pairs work gets a tenth of the rows."""
    X, labels = make_rows(n, 3, 8)
    hard, fuzzy, flame = (
        KMeans(8, random_state=0).fit(X),
        FuzzyCMeans(8, random_state=0).fit(X),
        FLAME().fit(X),
    )
    found = {
        "KMeans.fit": lambda: KMeans(8, random_state=0).fit(X),
        "FuzzyCMeans.fit": lambda: FuzzyCMeans(8, random_state=0).fit(X),
        "FLAME.fit": lambda: FLAME().fit(X),
        "BestK.fit": lambda: BestK(random_state=0).fit(X),
        "FLAME.cut": lambda: flame.cut(3),
        "FuzzyCMeans.members": fuzzy.members,
        "FLAME.members": flame.members,
    }
    for model in (hard, fuzzy, flame):
        for method in ("predict", "predict_proba", "transform", "score"):
            if hasattr(model, method):
                found[f"{type(model).__name__}.{method}"] = partial(getattr(model, method), X)
    per_row = {"X": X, "labels": labels, "memberships": fuzzy.memberships_}
    others = {"centers": fuzzy.cluster_centers_, "Y": fuzzy.cluster_centers_, "n_neighbors": 10}
    for name, function in inspect.getmembers(metrics, inspect.isfunction):
        rows = n // 10 if name in ALL_PAIRS else n
        known = {key: value[:rows] for key, value in per_row.items()} | others
        arguments = {key: known[key] for key in inspect.signature(function).parameters if key in known}
        found[name] = partial(function, **arguments)
    for name, function in inspect.getmembers(datasets, inspect.isfunction):
        if name.startswith("make_"):
            found[name] = partial(function, n, random_state=0)
    return found


def main():
    warnings.simplefilter("ignore")
    describe_machine()
    print_header("Call", "Job grows", "Time at 100,000 rows", "Time grows", "Peak MB", "Memory grows")
    usual, large = calls(100_000), calls(1_000_000)
    for name in usual:
        usual[name]()
        memory = [peak_megabytes(each[name]) for each in (usual, large)]
        times = [best_time(each[name], 0.2)[0] for each in (usual, large)]
        job = "100× (10,000 rows)" if name in ALL_PAIRS else "10×"
        print_row(
            name,
            job,
            seconds(times[0]),
            f"{times[1] / times[0]:.1f}×",
            f"{memory[0]:.1f}",
            f"{memory[1] / memory[0]:.1f}×",
        )


if __name__ == "__main__":
    with use_backend("cpu"):
        main()
