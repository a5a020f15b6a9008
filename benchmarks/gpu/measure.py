"""Checks each answer, and times it and its baselines."""

import hashlib
import time
import warnings
from dataclasses import asdict
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

import gpuclust
from benchmarks.gpu.card import Card
from benchmarks.gpu.cases import GROUPS
from benchmarks.gpu.peers import PACKAGES
from gpuclust.backends.arrays import to_host
from gpuclust.backends.cuda import device, runtime

ROOT = Path(__file__).parents[2]
CHECKED_ROWS = 5000
LABELLED_ROWS = 300
REPEATED_SECONDS = 0.5
LONG_SECONDS = 10  # a first call that takes longer is not repeated
_ROUNDING = 1e-5  # of a float32 sum of several hundred squares


def clocked(call):
    """Return the seconds of one call, with all its GPU work, and its result."""
    gpu = runtime.cupy().cuda.Device()
    gpu.synchronize()
    start = time.perf_counter()
    result = call()
    gpu.synchronize()
    return time.perf_counter() - start, result


def difference(found, expected):
    """Return the largest difference, with its sign, relative to the largest value. NaN is an error."""
    if found.shape != expected.shape or not np.isfinite(found).all():
        raise ValueError(f"The answer is not finite, or has shape {found.shape} and not {expected.shape}.")
    errors = np.ravel(found - expected)
    return float(errors[np.abs(errors).argmax()] / np.abs(expected).max())


def count_wrong_labels(X, model):
    """Count the rows, of some that are spread over X, whose centre is not the nearest in float64."""
    picks = np.linspace(0, len(X) - 1, LABELLED_ROWS).astype(int)
    squares = cdist(X[picks], model.cluster_centers_, "sqeuclidean")
    own = squares[np.arange(len(picks)), to_host(model.labels_)[picks]]
    return int(np.count_nonzero(~(own <= squares.min(axis=1) * (1 + _ROUNDING))))


def source_digest():
    """Return what identifies the measured code, with or without git."""
    files = [*ROOT.glob("kernels/*.cu*"), *ROOT.glob("gpuclust/**/*.py"), *ROOT.glob("benchmarks/gpu/*.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()[:16]


@cache
def made(make, shape):
    """Keep each set of rows, since making it takes longer than most calls."""
    return make(*shape)


def rows_of(case, count=None):
    """Return a case's first `count` host rows, and its settings for them."""
    X, labels = made(case.make, case.shape)
    return X[:count], {key: labels[:count] if key == "labels" else it for key, it in case.settings.items()}


def answer_of(case, X, result):
    return to_host(case.answer(X, result)).astype(float)


class Bench:
    def __init__(self, folder, rehearse):
        """`folder` keeps our answers, as a baseline may run in a later process."""
        self.folder, self.repeats = folder, 1 if rehearse else 7
        self.card = Card("Emulator, whose times mean nothing", 1e9, 1e9, np) if rehearse else Card.current()
        # Sizes that differ must stay different, or their cases would share a name.
        self.size = (lambda n: 200 + len(str(n))) if rehearse else int

    def measurements(self, groups):
        """Return (name, call, facts) of each measurement, the most valuable first."""
        machine = {
            "device": self.card.name,
            "source": source_digest(),
            "software": device.describe(),
            "bytes_per_second": self.card.bytes_per_second,
            "instructions_per_second": self.card.instructions_per_second,
        }
        own, rivals, slow, others = [], [], [], []
        for case in (case for group in groups for case in GROUPS[group](self.size)):
            facts = {"case": case.name, "machine": machine, "target": case.target and asdict(case.target)}
            (slow if case.slow else own).append((case.name, partial(self.run, self.ours, case), facts))
            for name in [*case.peers, *["CPU"] * case.beside_cpu]:
                decides = case.target and name in case.target.rivals
                call = partial(self.run, self.baseline, case, name)
                queue = slow if case.slow else rivals if decides else others
                queue.append((f"{case.name}: {name}", call, {**facts, "baseline": name}))
        return own + rivals + slow + others

    def run(self, measure, *arguments):
        self.card.free_cached_memory()
        with gpuclust.use_backend("cuda"), warnings.catch_warnings(action="ignore"):
            return measure(*arguments)

    def best(self, call):
        times = []
        while len(times) < self.repeats and sum(times) < REPEATED_SECONDS:
            times.append(clocked(call)[0])
        return min(times)

    def times(self, call, settings):
        """Return a warm call's seconds and, for an iteration, what one more step takes."""
        found = {"seconds": self.best(lambda: call(**settings))}
        if steps := settings.get("steps"):
            extra = self.best(lambda: call(**{**settings, "steps": 3 * steps})) - found["seconds"]
            found["step_seconds"] = extra / (2 * steps) if extra > 0 else None  # None: lost in the noise
        return found

    def answer_file(self, case):
        return self.folder / f"{case.name}.npy"

    def difference_from_cpu(self, case):
        X, settings = rows_of(case, CHECKED_ROWS)
        settings |= case.checked_with

        def answer():
            return to_host((case.checked_by or case.answer)(X, case.ours(X, **settings))).astype(float)

        found = answer()
        with gpuclust.use_backend("numpy"):  # which has nothing to compile
            return difference(found, answer())

    def ours(self, case):
        X, settings = rows_of(case)
        call = partial(case.ours, device.to_device(X))
        first, result = clocked(lambda: call(**settings))
        error = self.difference_from_cpu(case)
        if not abs(error) <= case.tolerance:
            return {"outcome": "failed", "reason": f"the answer differs from the CPU's by {error:.2g}"}
        if isinstance(result, gpuclust.KMeans) and (wrong := count_wrong_labels(X, result)):
            return {"outcome": "failed", "reason": f"{wrong} of {LABELLED_ROWS} labels are not the nearest"}
        np.save(self.answer_file(case), answer_of(case, X, result))
        found = {"outcome": "passed", "difference_from_cpu": error, "first_seconds": first}
        if first > LONG_SECONDS and "steps" not in settings:
            found["seconds"] = first
        else:
            found |= self.times(call, settings)
        if found["seconds"] < LONG_SECONDS / 4:
            found["host_seconds"] = self.best(lambda: case.ours(X, **settings))
        if case.pairs and (spent := found.get("step_seconds", found["seconds"])):
            floor = self.card.floor(X.nbytes + case.written, case.pairs * (2 * X.shape[1] + 3))
            found["share_of_floor"] = floor / spent
        return found

    def baseline(self, case, name):
        if name in PACKAGES and not find_spec(PACKAGES[name]):
            return {"outcome": "skipped", "reason": f"needs {PACKAGES[name]}"}
        X, settings = rows_of(case)
        xp = self.card.xp
        call = partial(case.ours, X) if name == "CPU" else partial(case.peers[name], xp, xp.asarray(X))
        with gpuclust.use_backend("cpu"):
            first, result = clocked(lambda: call(**settings))
            found = {"outcome": "passed", "first_seconds": first, **self.times(call, settings)}
        if self.answer_file(case).exists():
            found["difference"] = difference(answer_of(case, X, result), np.load(self.answer_file(case)))
        return found
