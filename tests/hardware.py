"""Runs the suite, the sanitizers and the benchmark on a GPU, in parts that each end within 8 minutes."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.gpu.cases import PARTS as BENCHMARKS
from gpuclust.backends.cuda import device

ROOT = Path(__file__).parents[1]
PART_SECONDS = 470
# A missing test dependency fails its part, but must not keep the other files from the GPU.
PYTEST = (sys.executable, "-m", "pytest", "-q", "-rfEs", "--continue-on-collection-errors")
WORKERS = ("-n", str(min(8, os.cpu_count())))
# Small cases that between them launch every kernel.
SANITIZED = (
    *("tests/cuda/test_rows.py", "tests/cuda/test_kernels.py", "tests/cuda/test_hardware.py"),
    *("-k", "not (thread_order or benchmark or forked or torch or cudf or under_the)"),
)
LARGE = (
    *("tests/cuda/test_hardware.py", "tests/test_large.py", "tests/test_flame.py"),
    *("-m", "large", "-k", "cuda"),
)
REHEARSED = ("tests/cuda/test_hardware.py", "-k", "every_feature")
PARTS = ("suite", "large", "memcheck", "racecheck", *BENCHMARKS)


def pytest_configure():
    """As a plug-in: give each array its own allocation, since inside CuPy's pool no overrun is seen."""
    if device.unusable_reason() is None:
        import cupy

        cupy.cuda.set_allocator(None)


def command_of(part, rehearse, forwarded):
    if part == "suite":
        return [*PYTEST, *(REHEARSED if rehearse else WORKERS)]
    if part == "large":
        return [*PYTEST, *LARGE, *["--collect-only"] * rehearse]
    if part in BENCHMARKS:
        return [sys.executable, "-m", "benchmarks.gpu", "--parts", part, *forwarded]
    tests = [*PYTEST, "-p", "tests.hardware", *SANITIZED]
    if rehearse:  # the last -k wins
        return [*tests, "-k", "under_the_sanitizer" if part == "racecheck" else "every_feature"]
    return ["compute-sanitizer", "--tool", part, "--error-exitcode", "1", "--report-api-errors", "no", *tests]


def passes(command, environment):
    child = psutil.Popen(command, cwd=ROOT, env=environment)
    try:
        return child.wait(PART_SECONDS) == 0
    except psutil.TimeoutExpired:
        print(f"Stopped after {PART_SECONDS} s.")
        for process in [*child.children(recursive=True), child]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--output", help="the folder for the benchmark's results")
    parser.add_argument("--commit", help="the last commit that changed kernels/, where git cannot tell")
    parser.add_argument("--rehearse", action="store_true", help="try each part's command without a GPU")
    options = parser.parse_args()
    if not options.rehearse:
        if reason := device.unusable_reason():
            parser.error(reason)
        if {"memcheck", "racecheck"} & set(options.parts) and not shutil.which("compute-sanitizer"):
            parser.error("compute-sanitizer is not on PATH. It comes with the CUDA Toolkit; see docs/gpu.md.")
    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch:
        output = scratch if options.rehearse else options.output and os.path.abspath(options.output)
        forwarded = [
            f"--{key}={value}" for key, value in [("output", output), ("commit", options.commit)] if value
        ]
        for part in options.parts:
            command = command_of(part, options.rehearse, forwarded + ["--rehearse"] * options.rehearse)
            print(f"\n== {part}: {subprocess.list2cmdline(command)}", flush=True)
            # With an empty kernel cache, a benchmark's first calls include compilation.
            cache = {"CUPY_CACHE_DIR": os.path.join(scratch, part)} if part in BENCHMARKS else {}
            outcomes[part] = passes(command, {**os.environ, **cache})
    print(*(f"{part}: {'passed' if passed else 'FAILED'}" for part, passed in outcomes.items()), sep="\n")
    return int(not all(outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
