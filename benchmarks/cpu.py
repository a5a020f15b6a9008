"""Times whole calls on the CPU beside the fastest peer, after checking each answer."""

import argparse
import warnings

import numpy as np
import pandas as pd

import gpuclust
from benchmarks.common import (
    KINDS,
    best_time,
    describe_machine,
    make_rows,
    peak_megabytes,
    print_header,
    print_row,
    seconds,
)
from benchmarks.cpu_cases import CASES, WORSE

SEPARATED, OVERLAPPING, UNIFORM = KINDS
SMALL_ROWS, SMALL_ALLOWANCE = 5000, 0.005
ONE_PASS = [
    (150, 4, 3, OVERLAPPING, "float64"),
    (2_000_000, 2, 16, UNIFORM, "float32"),
    (300_000, 24, 10, SEPARATED, "float64", "frame"),
    (100_000, 128, 256, OVERLAPPING, "float32"),
]
SHAPES = {
    "lloyd": [
        (150, 4, 3, OVERLAPPING, "float64"),
        (3_000, 50, 12, OVERLAPPING, "float64"),
        (20_000, 3, 8, UNIFORM, "float64"),
        (5_000_000, 1, 2, OVERLAPPING, "float32"),
        (1_000_000, 2, 16, UNIFORM, "float32"),
        (100_000, 4, 1024, OVERLAPPING, "float32"),
        (500_000, 8, 32, SEPARATED, "float64", "frame"),
        (200_000, 16, 64, UNIFORM, "float32"),
        (200_000, 32, 8, OVERLAPPING, "float32"),
        (100_000, 64, 50, OVERLAPPING, "float64"),
        (100_000, 128, 256, SEPARATED, "float32"),
        (100_000, 128, 256, UNIFORM, "float32"),
        (20_000, 768, 16, UNIFORM, "float32"),
        (20_000, 768, 512, OVERLAPPING, "float32"),
    ],
    "kmeans": [
        (150, 4, 3, OVERLAPPING, "float64"),
        (3_000, 8, 12, OVERLAPPING, "float64"),
        (10_000, 2, 20, OVERLAPPING, "float64", "frame"),
        (500_000, 3, 16, UNIFORM, "float32"),
        (30_000, 10, 30, UNIFORM, "float32"),
        (100_000, 32, 64, SEPARATED, "float32"),
        (20_000, 384, 40, OVERLAPPING, "float32"),
    ],
    "k-means++": [*ONE_PASS[:3], (50_000, 128, 128, OVERLAPPING, "float32")],
    "predict": [*ONE_PASS, (50_000, 768, 8, SEPARATED, "float32")],
    "score": ONE_PASS[1::2],
    "transform": ONE_PASS,
    "pairwise": [
        (1_000, 10, 1000, UNIFORM, "float64"),
        (20_000, 3, 1024, UNIFORM, "float32"),
        (10_000, 256, 1024, SEPARATED, "float32"),
    ],
    "fuzzy": [
        (150, 4, 3, OVERLAPPING, "float64"),
        (1_000_000, 2, 16, OVERLAPPING, "float32"),
        (300_000, 3, 4, UNIFORM, "float64"),
        (100_000, 16, 20, SEPARATED, "float64", "frame"),
        (30_000, 128, 32, SEPARATED, "float32"),
    ],
    "fuzzy-m": [(300_000, 2, 8, OVERLAPPING, "float64"), (50_000, 40, 16, SEPARATED, "float32")],
    "predict_proba": [(500_000, 3, 8, UNIFORM, "float32"), (50_000, 64, 32, SEPARATED, "float64")],
    "silhouette": [
        (150, 4, 3, OVERLAPPING, "float64"),
        (2_000, 10, 5, OVERLAPPING, "float64"),
        (20_000, 2, 10, SEPARATED, "float32"),
        (20_000, 4, 100, OVERLAPPING, "float64"),
        (20_000, 64, 10, OVERLAPPING, "float32"),
        (8_000, 768, 20, SEPARATED, "float32"),
        (8_000, 768, 20, SEPARATED, "float64"),
    ],
    "davies_bouldin": [*ONE_PASS, (8_000, 768, 20, SEPARATED, "float64")],
    "calinski_harabasz": ONE_PASS,
    "dbcv": [(20_000, 2, 20, SEPARATED, "float64"), (10_000, 32, 5, SEPARATED, "float32")],
    "neighbors": [
        (2_000, 20, 10, OVERLAPPING, "float64"),
        (500_000, 2, 10, SEPARATED, "float64"),
        (50_000, 8, 10, UNIFORM, "float32"),
        (30_000, 64, 10, UNIFORM, "float32"),
        (10_000, 768, 30, OVERLAPPING, "float32"),
    ],
    "flame": [(1_000_000, 2, 15, SEPARATED, "float32")],
}


def fresh_shapes(work, rng, count):
    """Draw shapes that keep the slowest peer to a few seconds."""

    def log_uniform(low, high):
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    for _ in range(count):
        d = 2 if work == "flame" else log_uniform(1, 768)
        k = log_uniform(2, 50 if work in ("neighbors", "flame") else 1024)
        if work in ("silhouette", "neighbors", "dbcv"):
            most = 2e5 / np.sqrt(d + 100)
        else:
            budget = {"kmeans": 2e8, "fuzzy": 2e8, "fuzzy-m": 2e8, "flame": 1e9}.get(work, 2e9)
            most = min(5e6, 5e7 / d, budget / (k * (d + 30)))
        n = log_uniform(max(150, 4 * k, most / 300), max(most, 8 * k))
        yield (
            n,
            d,
            k,
            rng.choice(KINDS),
            rng.choice(["float32", "float64"]),
            *(["frame"] * (rng.random() < 0.2)),
        )


def measure(work, n, d, k, kind, dtype, frame=None):
    X, labels = make_rows(n, d, k, kind, dtype)
    case = CASES[work](pd.DataFrame(X) if frame else X, labels, k)
    case.ours()  # compiles
    megabytes = peak_megabytes(case.ours)
    ours, result = best_time(case.ours)
    timed = {name: best_time(call) for name, call in case.peers.items()}
    remark = case.check(result, {name: found for name, (_, found) in timed.items()})
    peer = min(timed, key=lambda name: timed[name][0])
    ratio = timed[peer][0] / ours
    if n < SMALL_ROWS:
        target, met = "within 5 ms", ours <= timed[peer][0] + SMALL_ALLOWANCE
    else:
        target, met = f"{case.target:g}×", ratio >= case.target
    met = met and not (remark or "").startswith(WORSE)
    if not met and case.limits:
        limit, name = max((best_time(call)[0], name) for name, call in case.limits.items())
        met, remark = ours <= 1.2 * limit, f"{ours / limit:.2f}× the {name} time"
    shape = ", ".join(filter(None, (f"{n:,} × {d}", f"k = {k}", kind, dtype, frame)))
    verdict = ("met" if met else "**missed**") + (f"; {remark}" if remark else "")
    print_row(
        work,
        shape,
        seconds(ours),
        f"{megabytes:.0f}",
        peer,
        seconds(timed[peer][0]),
        f"{ratio:.3g}×",
        target,
        verdict,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--seed", type=int, help="draw fresh shapes from this seed")
    parser.add_argument("--count", type=int, default=4, help="fresh shapes for each kind of work")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    describe_machine(
        "scikit-learn", "scikit-learn-intelex", "faiss-cpu", "scikit-fuzzy", "fuzzy-c-means", "scipy"
    )
    print_header(
        "Work", "Input", "gpuclust", "Peak MB", "Fastest peer", "Its time", "Speed-up", "Target", "Result"
    )
    rng = np.random.default_rng(options.seed)
    with gpuclust.use_backend("cpu"):
        for work in options.work or CASES:
            for shape in SHAPES[work] if options.seed is None else fresh_shapes(work, rng, options.count):
                measure(work, *shape)


if __name__ == "__main__":
    main()
