"""The hardware check's supervisor keeps its deadline, and loses no more than the job that went wrong."""

import itertools
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.hardware.__main__ import SANITIZER_FINDING, SECONDS, deadlines
from tests.hardware.jobs import Supervisor
from tests.hardware.parts import DEFAULT_PARTS

# Each argument is a job, whose name is its code.
WORKER = """
import os, subprocess, sys, time
from tests.hardware.jobs import Job, Worker

faults = []

def wait_for_device():
    assert not faults, "illegal address"

def job(code):
    return Job(code, lambda: exec(code, globals()) or {"outcome": "passed", "process": os.getpid()})

Worker().serve([job(code) for code in sys.argv[1:]], wait_for_device)
"""


@pytest.fixture
def supervise(tmp_path):
    def run(*jobs, seconds=60, job_seconds=30, code=WORKER, record=lambda result: None, **options):
        results = []
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        Supervisor(
            [sys.executable, "-c", code, *jobs],
            environment,
            tmp_path,
            lambda result: (results.append(result), record(result)),
            job_seconds,
            **options,
        ).run(time.monotonic() + seconds)
        return results

    return run


def outcomes(results):
    return [result["outcome"] for result in results]


def test_the_next_job_runs_after_an_error_a_fault_a_crash_and_a_hang(supervise):
    jobs = ("1", "1 / 0", "2", "faults.append(1)", "3", "os._exit(7)", "time.sleep(99)", "4")
    results = supervise(*jobs, job_seconds=1.5)
    assert [result["name"] for result in results] == list(jobs)
    assert " ".join(outcomes(results)) == "passed failed passed failed passed crashed overran passed"
    assert results[0]["process"] == results[2]["process"] != results[4]["process"]
    assert "illegal address" in results[3]["reason"] and results[5]["reason"] == "exit status 7"


def test_the_deadline_ends_a_job_and_its_children(supervise):
    child = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(99)'])"
    results = supervise(f"print({child}.pid, flush=True); time.sleep(99)", "1", seconds=2)
    assert outcomes(results) == ["cut short", "not reached"]
    pid, limit = int(results[0]["log"]), time.monotonic() + 5
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < limit


def test_results_come_while_later_jobs_run(supervise, tmp_path):
    seen = tmp_path / "seen"
    waiting = f"while not os.path.exists({str(seen)!r}): time.sleep(0.01)"
    assert outcomes(supervise("1", waiting, record=lambda result: seen.touch())) == ["passed"] * 2


def test_workers_run_each_job_once(supervise):
    jobs = [f"time.sleep(0.02); {number}" for number in range(20)]
    results = supervise(*jobs, n_workers=3)
    assert sorted(result["name"] for result in results) == sorted(jobs)
    assert set(outcomes(results)) == {"passed"}


def test_a_worker_that_cannot_start_is_not_started_again(supervise):
    results = supervise(code="raise SystemExit('no driver')")
    assert outcomes(results) == ["crashed", "not reached"]
    assert "no driver" in results[0]["reason"]


@pytest.mark.parametrize(
    ("line", "is_finding"),
    [
        ("COMPUTE-SANITIZER", False),
        ("ERROR SUMMARY: 0 errors", False),
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", False),
        ("Invalid __global__ write of size 4 bytes", True),
        ("RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)", True),
    ],
)
def test_a_sanitizers_finding_counts_even_if_its_process_is_killed(supervise, line, is_finding):
    job = f"print('..========= {line}', flush=True); time.sleep(99)"
    results = supervise(job, job_seconds=0.5, alarm=SANITIZER_FINDING)
    assert outcomes(results) == ["failed"] * is_finding + ["overran"]


def test_a_sanitizer_that_never_sums_up_has_not_passed(supervise):
    results = supervise("1", code=f"{WORKER}time.sleep(99)", job_seconds=0.5, alarm=SANITIZER_FINDING)
    assert outcomes(results) == ["passed", "overran"]


def test_every_default_part_has_time_within_eight_minutes():
    ends = deadlines(DEFAULT_PARTS, 0, SECONDS)
    assert list(ends) == ["features", "benchmark", "tests", "memcheck", "racecheck"]
    marks = [0, *ends.values()]
    assert marks[-1] < 480 and all(end - start > 30 for start, end in itertools.pairwise(marks))
