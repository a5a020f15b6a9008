"""Timing, memory, data and tables for the benchmarks."""

import platform
import time
import tracemalloc
from importlib.metadata import version
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

KINDS = ("separated", "overlapping", "uniform")


def best_time(call, budget=0.5, most=7):
    """Return the least seconds of up to `most` calls that fit in `budget` seconds, and the last result."""
    time.sleep(0.12)  # lets the previous library's threads stop spinning
    times = []
    while len(times) < most and sum(times) < budget:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def peak_megabytes(call):
    """Return the most memory that a call holds at once in arrays and Python objects, its result included."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def make_rows(n, d, k, kind="separated", dtype="float32", seed=0):
    """Return rows and the number of the cluster that each was drawn from."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(k, size=n)
    if kind == "uniform":
        return rng.random((n, d), dtype=dtype), labels
    centers = rng.uniform(-10, 10, (k, d)).astype(dtype)
    # About the distance from a centre to its nearest neighbour.
    gap = 8 * np.sqrt(d) / k ** (1 / d)
    rows = rng.standard_normal((n, d), dtype=dtype)
    rows *= float(gap / (4 * np.sqrt(d)) if kind == "separated" else gap / 4)
    rows += centers[labels]
    return rows, labels


def load_set(data, name):
    """Return the rows and labels of a set such as "sipu/s1" in a copy of the clustering benchmark suite."""
    stem = Path(data) / "suite" / name
    return np.loadtxt(f"{stem}.data.gz", ndmin=2), np.loadtxt(f"{stem}.labels0.gz", dtype=int)


def describe_machine(*packages):
    """Print what the figures were measured on."""
    # The hardware check prints tables without gpuclust.
    from gpuclust.backends.numba.vectors import VECTOR_BYTES
    from gpuclust.host.threads import thread_count

    blas = {library.get("architecture") for library in threadpool_info()} - {None}
    print(f"{platform.platform()}, {thread_count()} threads")
    print(f"Our vectors: {4 * VECTOR_BYTES} bits. BLAS kernels: {', '.join(sorted(blas))}")
    print(
        ", ".join(f"{name} {version(name)}" for name in ("gpuclust", "numpy", "numba", *packages)), end="\n\n"
    )


def print_header(*titles):
    """Begin a Markdown table."""
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def seconds(value):
    """Format a time."""
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"
