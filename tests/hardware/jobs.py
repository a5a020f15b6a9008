"""Runs named jobs in worker processes, so that no fault, crash or hang costs more than its own job.

Every worker lists the same jobs in the same order, and takes each one that no other has claimed. It tells
the supervisor what it does in a journal, one JSON object a line.
"""

import faulthandler
import hashlib
import json
import os
import re
import subprocess
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

FAULTS = ("failed", "crashed", "overran")
_POLL_SECONDS = 0.05
_LOG_CHARACTERS = 4000
# Workers take no new job in the last part of their time, so that most end by themselves.
_CLOSING_SHARE, _MOST_CLOSING_SECONDS = 0.15, 6


@dataclass
class Job:
    name: str
    run: Callable[[], dict]
    """Returns the result, with its "outcome"."""
    facts: dict = field(default_factory=dict)
    """Part of the result, whatever the outcome."""


class Worker:
    """The worker's side. Create it before anything redirects the standard streams."""

    def __init__(self):
        self.journal = Path(os.environ["HARDWARE_JOURNAL"])
        self.folder = self.journal.parent
        self.job_seconds = float(os.environ["HARDWARE_JOB_SECONDS"])
        self.log = os.dup(2)
        faulthandler.enable(self.log)

    def serve(self, jobs, wait_for_device):
        """Run unclaimed jobs, and return early once `wait_for_device` raises: a CUDA fault never clears."""
        self._tell(plan={job.name: job.facts for job in jobs})
        for job in jobs:
            if (self.folder / "closed").exists():
                return
            if not self._claim(job.name):
                continue
            self._tell(began=job.name)
            # Shows where a job hangs, just before it is killed.
            faulthandler.dump_traceback_later(0.95 * self.job_seconds, file=self.log)
            result, fault = _attempt(job.run), _attempt(wait_for_device)
            faulthandler.cancel_dump_traceback_later()
            self._tell(ended=fault if fault and result["outcome"] not in FAULTS else result)
            if fault:
                return

    def _claim(self, name):
        try:
            _claim_file(self.folder, name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _tell(self, **event):
        with self.journal.open("a", encoding="utf-8") as journal:
            journal.write(json.dumps(event) + "\n")


def _claim_file(folder, name):
    return folder / hashlib.sha256(name.encode()).hexdigest()


def _attempt(call):
    try:
        return call()
    except Exception as error:
        return {"outcome": "failed", "reason": repr(error), "log": traceback.format_exc()}


class _Process:
    """The supervisor's view of one worker."""

    def __init__(self, command, environment, stem, job_seconds):
        self.journal, self.log = stem.with_suffix(".jsonl"), stem.with_suffix(".log")
        self.job, self.n_jobs, self.heard_at, self._n_read = None, 0, None, 0
        self.journal.touch()
        settings = {"HARDWARE_JOURNAL": str(self.journal), "HARDWARE_JOB_SECONDS": str(job_seconds)}
        with self.log.open("wb") as log:
            self.child = psutil.Popen(
                command, env=environment | settings, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def new_events(self):
        with self.journal.open("rb") as journal:
            journal.seek(self._n_read)
            lines = [line for line in journal if line.endswith(b"\n")]
        self._n_read += sum(map(len, lines))
        return map(json.loads, lines)

    def output(self):
        return self.log.read_text(encoding="utf-8", errors="replace")


def kill(child):
    """Kill a process and its descendants, without waiting: one that is stuck in a driver may never end."""
    with suppress(psutil.NoSuchProcess):
        for process in [child, *child.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@dataclass
class Supervisor:
    command: list
    environment: dict
    folder: Path
    """Empty at first, and shared by the workers."""
    record: Callable[[dict], None]
    """Gets each job's result once, as soon as it is known."""
    job_seconds: float
    n_workers: int = 1
    alarm: str | None = None
    """A pattern that makes a worker's output a failure."""

    def run(self, deadline):
        """Return when every job has a result, which is by `deadline` on the monotonic clock."""
        closing = deadline - min(_CLOSING_SHARE * (deadline - time.monotonic()), _MOST_CLOSING_SECONDS)
        self._plan, self._begun, self._running, self._n_started = None, set(), [], 0
        try:
            for _ in range(self.n_workers):
                self._start()
            while self._running:
                time.sleep(_POLL_SECONDS)
                now = time.monotonic()
                if now >= closing:
                    (self.folder / "closed").touch()
                for process in list(self._running):
                    if self._has_ended(process, out_of_time=now >= deadline):
                        self._running.remove(process)
                        # A worker that could not take one job would fail again.
                        if process.n_jobs and now < closing and self._has_unclaimed_jobs():
                            self._start()
        finally:
            for process in self._running:
                kill(process.child)
        if self._plan is None:
            self.record({"name": "every job", "outcome": "not reached", "reason": "no worker got ready"})
        for name, facts in (self._plan or {}).items():
            if name not in self._begun:
                self.record({"name": name, **facts, "outcome": "not reached"})

    def _has_unclaimed_jobs(self):
        return not all(_claim_file(self.folder, name).exists() for name in self._plan)

    def _start(self):
        self._n_started += 1
        stem = self.folder / f"worker-{self._n_started}"
        self._running.append(_Process(self.command, self.environment, stem, self.job_seconds))

    def _has_ended(self, process, out_of_time):
        status = process.child.poll()  # first, so that an ended worker's journal is read to its end
        self._read(process)
        silence = time.monotonic() - process.heard_at if process.heard_at else 0
        if status is None and not out_of_time and silence <= self.job_seconds:
            return False
        if status is None:
            kill(process.child)
            outcome = "overran" if silence > self.job_seconds else "cut short"
            reason = f"stopped after {silence:.0f} s"
        else:
            outcome, reason = "crashed", f"exit status {status}"
        output = process.output()
        ending = {"outcome": outcome, "reason": reason, "log": output[-_LOG_CHARACTERS:]}
        alarm = self.alarm and re.search(self.alarm, output)
        if alarm:
            log = output[alarm.start() :][:_LOG_CHARACTERS]
            self.record({"name": process.log.stem, "outcome": "failed", "reason": alarm[0], "log": log})
        if process.job:
            self._finish(process, ending)
        elif status and not alarm:
            last_line = output.strip().rpartition("\n")[2]
            self.record({"name": process.log.stem, **ending, "reason": f"{reason}: {last_line}"})
        elif status is None and self.alarm:  # findings may have been left unwritten
            self.record({"name": process.log.stem, **ending, "reason": "stopped before its summary"})
        return True

    def _read(self, process):
        for event in process.new_events():
            if "plan" in event:
                self._plan = (self._plan or {}) | event["plan"]
            elif "began" in event:
                process.job, process.n_jobs = event["began"], process.n_jobs + 1
                self._begun.add(process.job)
            else:
                self._finish(process, event["ended"])
            process.heard_at = time.monotonic()

    def _finish(self, process, result):
        name, process.job = process.job, None
        took = round(time.monotonic() - process.heard_at, 1)
        self.record({"name": name, **self._plan[name], **result, "job_seconds": took})
