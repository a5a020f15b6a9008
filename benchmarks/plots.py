"""The time to draw and save each plot of a million rows. The target is 3 s.

Run as ``python -m benchmarks.plots``. Fitting is not timed.
"""

import argparse
import io
from functools import partial

import matplotlib.pyplot as plt

from benchmarks.common import best_time, describe_machine, make_rows, print_header, print_row, seconds
from gpuclust import FLAME, BestK, FuzzyCMeans, plot

TARGET_SECONDS = 3
SHAPES = ((2, 5), (16, 50))
"""Features and clusters."""


def draw_and_save(draw, *arguments):
    """Draw a plot and encode it as a PNG."""
    figure = draw(*arguments).figure
    figure.savefig(io.BytesIO(), format="png")
    plt.close(figure)


def cases(n, d, k):
    """Yield each plot with its arguments."""
    X, y = make_rows(n, d, k, "overlapping")
    fuzzy = FuzzyCMeans(k, keep_memberships=False, max_samples=50_000, random_state=0).fit(X)
    yield plot.clusters, X, fuzzy, y
    for draw in (plot.memberships, plot.center_paths, plot.profiles):
        yield draw, X, fuzzy
    yield plot.silhouette, X, fuzzy.labels_
    yield plot.best_k, BestK(k_range=range(2, 2 * k, k // 5), max_samples=5000, random_state=0).fit(X)
    if d == 2:  # with many features, FLAME's own fit is quadratic in the rows
        flame = FLAME(k).fit(X)
        for draw in (plot.flame_structure, plot.clusters, plot.memberships, plot.profiles):
            yield draw, X, flame


def main():
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    n = parser.parse_args().rows
    plt.switch_backend("agg")
    describe_machine("matplotlib")
    print_header(
        "plot", "of", "rows × features", "k", "first call, with savefig", f"under {TARGET_SECONDS} s"
    )
    for d, k in SHAPES:
        for draw, *arguments in cases(n, d, k):
            taken, _ = best_time(partial(draw_and_save, draw, *arguments), most=1)
            model = next((type(given).__name__ for given in arguments if hasattr(given, "fit")), "labels")
            met = "yes" if taken < TARGET_SECONDS else "no"
            print_row(draw.__name__, model, f"{n:,} × {d}", k, seconds(taken), met)


if __name__ == "__main__":
    main()
