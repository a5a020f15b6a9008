"""The ``gpuclust`` command: generates an instance, clusters it with every algorithm, and reports."""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score

import gpuclust
from gpuclust.backends.switch import BACKENDS

# The adjusted Rand index of more rows would take longer than clustering them.
_JUDGED_ROWS = 1_000_000


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuclust",
        description="Generate Gaussian clusters, run every algorithm on them, and print times and quality.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--points", type=int, default=100_000, help="rows to generate")
    parser.add_argument("--features", type=int, default=2, help="columns to generate")
    parser.add_argument("--clusters", type=int, default=5, help="true clusters")
    parser.add_argument("--seed", type=int, default=0, help="for the data and the algorithms")
    parser.add_argument("--backend", choices=BACKENDS, default="auto", help="where to compute")
    parser.add_argument(
        "--plot", metavar="FILE", help="save a picture of the clusterings, such as clusters.png"
    )
    parser.add_argument("--version", action="version", version=gpuclust.__version__)
    return parser


def _models(k: int, seed: int, backend: str) -> dict[str, Any]:
    return {
        "KMeans": gpuclust.KMeans(k, random_state=seed, backend=backend),
        "FuzzyCMeans": gpuclust.FuzzyCMeans(k, random_state=seed, backend=backend),
        "FLAME": gpuclust.FLAME(k, backend=backend),
        "BestK": gpuclust.BestK(random_state=seed, backend=backend),
    }


def _save_picture(path: str, X: np.ndarray, y: np.ndarray, models: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 10), layout="constrained")
    for (name, model), ax in zip(models.items(), figure.subplots(2, 2).flat, strict=True):
        gpuclust.plot.clusters(X, model, y_true=y, ax=ax).set_title(name)
    figure.savefig(path, dpi=110)


def _run(options: argparse.Namespace) -> None:
    gpuclust.show_config()
    X, y = gpuclust.datasets.make_overlapping(
        options.points,
        n_clusters=options.clusters,
        n_features=options.features,
        separation=7.0,
        random_state=options.seed,
    )
    X = X.astype(np.float32)
    judged = slice(None, None, -(-len(X) // _JUDGED_ROWS))
    print(f"\n{len(X):,} rows, {options.features} features, {options.clusters} true clusters")
    print("Times include compilation on first use. ARI is agreement with the true clusters; 1 is perfect.\n")
    print(f"{'algorithm':<13}{'back end':<10}{'seconds':>9}{'clusters':>10}{'ARI':>8}")
    models = _models(options.clusters, options.seed, options.backend)
    for name, model in models.items():
        start = time.perf_counter()
        labels = model.fit_predict(X)
        seconds = time.perf_counter() - start
        found = np.count_nonzero(np.bincount(labels + 1)[1:])
        quality = adjusted_rand_score(y[judged], labels[judged])
        print(f"{name:<13}{model.backend_:<10}{seconds:>9.3f}{found:>10}{quality:>8.3f}", flush=True)
    if options.plot:
        _save_picture(options.plot, X, y, models)
        print(f"\nSaved {options.plot}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = _parser()
    options = parser.parse_args(arguments)
    for name, least in (("points", max(options.clusters, 3)), ("features", 1), ("clusters", 1), ("seed", 0)):
        if getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}")
    try:
        _run(options)
    except (MemoryError, OSError, RuntimeError, ValueError) as error:
        parser.exit(1, f"gpuclust: {error}\n")


if __name__ == "__main__":
    main()
