"""The waits of a new process: importing, compiling on first use, and loading compiled code later."""

import os
import subprocess
import sys
import tempfile

from benchmarks.common import describe_machine, print_header, print_row, seconds

IMPORT = """
import time, sklearn.base
start = time.perf_counter()
import gpuclust
print(time.perf_counter() - start)
"""
WAIT = """
import time, gpuclust
from gpuclust import *
from benchmarks.common import make_rows
X, y = make_rows({rows}, {features}, 8)
times = []
for _ in range(2):
    start = time.perf_counter()
    {call}
    times.append(time.perf_counter() - start)
print(times[0] - times[1])
"""
CALLS = [
    ("KMeans(8).fit(X)", 100_000, 2),
    ("KMeans(100).fit(X)", 50_000, 64),
    ("FuzzyCMeans(8).fit(X)", 100_000, 2),
    ("FuzzyCMeans(30, max_iter=9).fit(X)", 50_000, 64),
    ("FLAME().fit(X)", 50_000, 2),
    ("FLAME().fit(X)", 10_000, 64),
    ("BestK().fit(X)", 20_000, 2),
    ("metrics.silhouette_score(X, y)", 20_000, 2),
]


def measure(code, **environment):
    environment = {**os.environ, "GPUCLUST_BACKEND": "cpu", **environment}
    return float(
        subprocess.run(
            [sys.executable, "-c", code], env=environment, check=True, stdout=subprocess.PIPE
        ).stdout
    )


def main():
    describe_machine("scikit-learn")
    print(f"import gpuclust, after sklearn.base: {seconds(min(measure(IMPORT) for _ in range(3)))}")
    print_header("Call", "Input", "Wait after installing", "Wait in a later process")
    for call, rows, features in CALLS:
        with tempfile.TemporaryDirectory() as cache:
            code = WAIT.format(call=call, rows=rows, features=features)
            waits = [seconds(measure(code, NUMBA_CACHE_DIR=cache)) for _ in range(2)]
        print_row(f"`{call}`", f"{rows:,} × {features}", *waits)


if __name__ == "__main__":
    main()
