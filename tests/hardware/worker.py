"""A process that runs tests or benchmark cases for the supervisor."""

import argparse
import re
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest

from gpuclust.backends.cuda import device, runtime
from tests.hardware.jobs import Job, Worker

_MISSING_PACKAGE = re.compile(r"No module named '(?!(?:gpuclust|tests|benchmarks)\b)(\w+)'")


def broadest_first(items):
    """Order tests so that each function and feature has run once before any runs a second time."""
    seen, turns = Counter(), {}
    for item in items:
        feature = item.callspec.params.get("feature") if hasattr(item, "callspec") else None
        key = item.path, item.originalname, feature
        turns[item] = seen[key]
        seen[key] += 1
    return sorted(items, key=turns.get)


def result_of(reports):
    """Sum up pytest's reports on one test, or on a file that it could not collect."""
    for report in reports:
        if report.failed:
            log = report.longreprtext
            if report.when == "collect" and (missing := _MISSING_PACKAGE.search(log)):
                return {"outcome": "skipped", "reason": f"needs {missing[1]}"}
            errors = re.findall(r"^E +(\S.*)", log, re.MULTILINE)
            return {"outcome": "failed", "reason": " ".join(errors[:3]), "log": log}
    for report in reports:
        if report.skipped:
            reason = report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2]
            missing = _MISSING_PACKAGE.search(reason)
            reason = f"needs {missing[1]}" if missing else reason.removeprefix("Skipped: ")
            return {"outcome": "skipped", "reason": reason}
    return {"outcome": "passed"}


class TestsAsJobs:
    """A pytest plug-in that hands the collected tests to `serve`."""

    def __init__(self, serve):
        self.serve, self.lost_files, self.reports = serve, [], []

    def pytest_collectreport(self, report):
        if not report.passed:
            self.lost_files.append(Job(report.nodeid, partial(result_of, [report]), {"whole_file": True}))

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtestloop(self, session):
        tests = [Job(item.nodeid, partial(self.run, item)) for item in broadest_first(session.items)]
        self.serve(self.lost_files + tests)
        return True

    def run(self, item):
        self.reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return result_of(self.reports)


def serve_tests(serve, arguments):
    """Return pytest's exit status only if it could not run: the tests' own results are in the journal."""
    status = pytest.main(["-q", "--no-summary", "-p", "no:cacheprovider", *arguments], [TestsAsJobs(serve)])
    return 0 if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) else status


def serve_benchmark(serve, groups, folder, rehearse):
    from benchmarks.gpu.measure import Bench
    from tests.emulator import emulation

    with emulation() if rehearse else nullcontext():
        serve([Job(*measurement) for measurement in Bench(folder, rehearse).measurements(groups)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--no-pool", action="store_true")
    parser.add_argument("kind", choices=["tests", "benchmark"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options, worker = parser.parse_args(), Worker()
    if not options.rehearse:
        if reason := device.unusable_reason():  # the tests would pass under the emulator
            return reason
        if options.no_pool:  # an overrun that stays inside CuPy's pool is not seen
            runtime.cupy().cuda.set_allocator(None)

    def serve(jobs):
        chosen = [job for job in jobs if "whole_file" in job.facts or re.search(options.match, job.name)]
        worker.serve(chosen, (lambda: None) if options.rehearse else runtime.cupy().cuda.Device().synchronize)

    if options.kind == "tests":
        return serve_tests(serve, options.arguments)
    return serve_benchmark(serve, options.arguments, worker.folder, options.rehearse)


if __name__ == "__main__":
    sys.exit(main())
