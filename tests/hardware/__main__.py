"""Checks and times gpuclust on a GPU, most valuable part first, within one deadline."""

# This process never loads CUDA or gpuclust, so that neither can keep it from its deadline.

import argparse
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import psutil

from benchmarks.gpu.report import Report
from tests.hardware.jobs import FAULTS, Supervisor, kill
from tests.hardware.parts import DEFAULT_PARTS, PARTS

ROOT = Path(__file__).parents[2]
SECONDS = 470  # leaves 10 of the 8 minutes for starting and ending
MOST_WORKERS = 8  # each holds a CUDA context of about half a gigabyte
UNFINISHED = ("cut short", "not reached")
# compute-sanitizer begins each message so, in the middle of pytest's dots. All but its banner and a summary
# of no errors is a finding.
SANITIZER_FINDING = r"(?<!=)========= (?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )\S.*"
PROBE = """
import sys
from gpuclust.backends.cuda import device
print(*device.describe(), sep="\\n")
sys.exit(device.unusable_reason() is not None)
"""


class Results:
    """Writes and prints each result as it comes."""

    def __init__(self, path, report):
        self.path, self.report, self.counts = path, report, {}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def record(self, part, result):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"part": part, **result}, ensure_ascii=False) + "\n")
        outcome = result["outcome"]
        if result.get("baseline") and outcome in FAULTS:  # a finding about the peer, and no fault of ours
            outcome = f"baselines {outcome}"
        self.counts.setdefault(part, Counter())[outcome] += 1
        if "case" in result:
            self.report.add(result)
        elif "reason" in result:
            print(f"{outcome}: {result['name']}: {result['reason'][:200]}", flush=True)

    def _every_part_ran(self):
        return self.counts and all(counts["passed"] for counts in self.counts.values())

    def conclude(self):
        """Print the summary, and return the exit status."""
        self.report.print_targets()
        print()
        for part, counts in self.counts.items():
            print(f"{part}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}")
        outcomes = set().union(*self.counts.values())
        if outcomes.intersection(FAULTS):
            status, verdict = 1, "FAILED"
        elif outcomes.intersection(UNFINISHED) or not self._every_part_ran():
            status, verdict = 3, "Nothing failed, but not everything ran"
        else:
            status, verdict = 0, "Passed"
        print(f"{verdict}. Every result is in {self.path}.")
        return status


def gpu_is_usable(environment, seconds):
    probe = psutil.Popen([sys.executable, "-c", PROBE], env=environment)
    try:
        return probe.wait(seconds) == 0
    except psutil.TimeoutExpired:
        kill(probe)
        print(f"CUDA did not start within {seconds:.0f} s.")
        return False


def run_part(part, options, environment, folder, deadline, record):
    command = [sys.executable, "-m", "tests.hardware.worker", f"--match={options.match}"]
    command += ["--rehearse"] * options.rehearse
    if part.sanitizer:
        if not shutil.which("compute-sanitizer"):
            reason = "it is not on PATH; it comes with the CUDA Toolkit"
            record({"name": "compute-sanitizer", "outcome": "not reached", "reason": reason})
            return
        tool = ["compute-sanitizer", "--tool", part.sanitizer, "--error-exitcode", "1"]
        # Python's imports can outlast the tool's wait for a first CUDA call.
        command = [*tool, "--launch-timeout", "600", "--report-api-errors", "no", *command, "--no-pool"]
    n_workers = options.workers if part.parallel else 1
    if n_workers > 1:
        environment = {"OMP_NUM_THREADS": str(max(1, os.cpu_count() // n_workers))} | environment
    folder.mkdir()
    Supervisor(
        [*command, part.kind, *part.arguments],
        environment,
        folder,
        record,
        job_seconds=max(1, part.job_share * (deadline - time.monotonic())),
        n_workers=n_workers,
        alarm=part.sanitizer and SANITIZER_FINDING,
    ).run(deadline)


def deadlines(names, start, end):
    """Return when each part must end. Time that one leaves goes to the next, and none takes from a later."""
    marks = list(itertools.accumulate(PARTS[name].weight for name in names))
    return {name: start + (end - start) * mark / marks[-1] for name, mark in zip(names, marks, strict=True)}


def kernels_commit():
    if not shutil.which("git"):
        return "unknown"
    command = ["git", "log", "-1", "--format=%H", "--", "kernels"]
    return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip() or "unknown"


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.hardware", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(DEFAULT_PARTS))
    add("--seconds", type=float, default=SECONDS, help="the time for all parts together")
    add("--match", default="", help="run only the tests and cases whose names match this regular expression")
    add("--workers", type=int, default=min(MOST_WORKERS, os.cpu_count()), help="processes that run tests")
    add("--output", type=lambda name: Path(name).resolve(), help="the folder for the results")
    add("--commit", help="the last commit that changed kernels/, where git cannot tell")
    add("--rehearse", action="store_true", help="run without a GPU, at tiny sizes under the emulator")
    return parser.parse_args(arguments)


def main(arguments=None):
    start, options = time.monotonic(), parse(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers end too
    os.chdir(ROOT)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    if not options.rehearse and not gpu_is_usable(environment, options.seconds / 4):
        return 2
    folder = options.output or ROOT / "build" / "hardware"
    report_folder = folder if options.output or options.rehearse else ROOT / "benchmarks" / "results"
    results = Results(folder / "check.jsonl", Report(report_folder, options.commit or kernels_commit()))
    ends = deadlines(dict.fromkeys(options.parts), time.monotonic(), start + options.seconds)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name, end in ends.items():
            print(f"\n== {name}, from {time.monotonic() - start:.0f} s to {end - start:.0f} s", flush=True)
            record = partial(results.record, name)
            run_part(PARTS[name], options, environment, Path(scratch) / name, end, record)
    return results.conclude()


if __name__ == "__main__":
    sys.exit(main())
