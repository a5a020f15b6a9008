"""Checks each answer against the CPU, times it, and writes benchmarks/results/<card>.json."""

import argparse
import json
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import gpuclust
from benchmarks.common import print_header, print_row, seconds
from benchmarks.gpu.card import Card
from benchmarks.gpu.cases import PARTS
from gpuclust.backends.arrays import to_host
from gpuclust.backends.cuda import device, runtime

ROOT = Path(__file__).parents[2]
CHECKED_ROWS = 20_000
REHEARSED_ROWS = 300


def clocked(call):
    """Return the seconds of one call, with all its GPU work, and its result."""
    gpu = runtime.cupy().cuda.Device()
    gpu.synchronize()
    start = time.perf_counter()
    result = call()
    gpu.synchronize()
    return time.perf_counter() - start, result


def difference(found, expected):
    """Return the largest difference relative to the largest value. NaN stays NaN."""
    found, expected = (to_host(answer).astype(float) for answer in (found, expected))
    return float(np.abs(found - expected).max() / np.abs(expected).max())


class Bench:
    def __init__(self, card, repeats):
        self.card, self.repeats = card, repeats

    def best(self, call):
        times = []
        while len(times) < self.repeats and sum(times) < 2:
            times.append(clocked(call)[0])
        return min(times)

    def times(self, call, settings):
        """Return a warm call's seconds and, for an iteration, what one more step takes."""
        found = {"seconds": self.best(lambda: call(**settings))}
        if steps := settings.get("steps"):
            longer = self.best(lambda: call(**{**settings, "steps": 3 * steps}))
            found["step_seconds"] = max(longer - found["seconds"], 1e-9) / (2 * steps)
        return found

    def peer(self, call, X, settings, ours):
        xp = self.card.xp
        self.card.free_cached_memory()
        rows = xp.asarray(X)
        try:
            first, answer = clocked(lambda: call(xp, rows, **settings))
        except ModuleNotFoundError as error:
            return {"failed": f"{error.name} is not installed"}
        except Exception as error:  # a peer that refuses a shape is a result
            return {"failed": repr(error)[:300]}
        found = self.times(lambda **options: call(xp, rows, **options), settings)
        return {**found, "first_seconds": first, "difference": difference(answer, ours)}

    def measure(self, case):
        X, labels = case.rows()

        def settings_for(count):
            return {key: labels[:count] if key == "labels" else value for key, value in case.settings.items()}

        def on_cpu(rows):
            with gpuclust.use_backend("cpu"):
                return case.ours(rows, **settings_for(len(rows)))

        settings, rows, few = settings_for(len(X)), device.to_device(X), X[:CHECKED_ROWS]
        first, answer = clocked(lambda: case.ours(rows, **settings))
        error = difference(case.ours(few, **settings_for(len(few))), on_cpu(few))
        result = {"right": error <= case.tolerance, "difference_from_cpu": error, "target": case.target}
        if not result["right"]:
            return result
        result |= self.times(lambda **options: case.ours(rows, **options), settings)
        result |= {"first_seconds": first, "host_seconds": self.best(lambda: case.ours(X, **settings))}
        if case.pairs:
            floor = self.card.floor(X.nbytes + case.written, case.pairs * (2 * X.shape[1] + 3))
            result["share_of_floor"] = floor / result.get("step_seconds", result["seconds"])
        result["peers"] = {name: self.peer(call, X, settings, answer) for name, call in case.peers.items()}
        if case.beside_cpu:
            on_cpu(X)
            result["cpu_seconds"] = self.best(lambda: on_cpu(X))
        return result


def cells(result):
    if not result["right"]:
        return [f"WRONG by {result['difference_from_cpu']:.2g}", *[""] * 6]
    key = "step_seconds" if "step_seconds" in result else "seconds"
    beside = [
        f"{name}: {peer.get('failed') or format(peer[key] / result[key], '.2f') + '×'}"
        for name, peer in result["peers"].items()
    ]
    if "cpu_seconds" in result:
        beside.append(f"CPU: {result['cpu_seconds'] / result['host_seconds']:.2f}×")
    keys = ("seconds", "host_seconds", "first_seconds", "step_seconds")
    times = [seconds(result[key]) if key in result else "" for key in keys]
    share = f"{result['share_of_floor']:.0%}" if "share_of_floor" in result else ""
    return [*times, share, "; ".join(beside), result["target"]]


def run(bench, parts, size, folder, commit):
    """Measure some parts, keeping the other parts' results for this commit. Return whether all were right."""
    card = bench.card
    path = folder / f"{re.sub('[^a-z0-9]+', '-', card.name.lower())}.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    report = {
        "device": card.name,
        "commit": commit,
        "software": device.describe(),
        "bytes_per_second": card.bytes_per_second,
        "instructions_per_second": card.instructions_per_second,
        "cases": earlier["cases"] if earlier.get("commit") == commit else {},
    }
    folder.mkdir(parents=True, exist_ok=True)
    print(card.name)
    print_header("Case", "Device input", "Host input", "First call", "Step", "Floor", "Speed-up", "Target")
    right = True
    with gpuclust.use_backend("cuda"), warnings.catch_warnings(action="ignore"):
        for case in (case for part in parts for case in PARTS[part](size)):
            result = report["cases"][case.name] = bench.measure(case)
            print_row(case.name, *cells(result))
            right &= result["right"]
            path.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    return right


def kernels_commit():
    command = ["git", "log", "-1", "--format=%H", "--", "kernels"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or "unknown"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, help="the folder for the results")
    parser.add_argument("--commit", help="the last commit that changed kernels/, where git cannot tell")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes under the emulator; needs --output"
    )
    options = parser.parse_args(arguments)
    commit = options.commit or kernels_commit()
    if not options.rehearse:
        if reason := device.unusable_reason():
            parser.error(reason)
        folder = options.output or ROOT / "benchmarks" / "results"
        return int(not run(Bench(Card.current(), 7), options.parts, int, folder, commit))
    if not options.output:
        parser.error("a rehearsal is no result: name another folder with --output")
    from tests.emulator import emulation

    with emulation():
        bench = Bench(Card("Emulator, whose times mean nothing", 1e9, 1e9, np), 1)
        return int(not run(bench, options.parts, lambda n: REHEARSED_ROWS, options.output, commit))


if __name__ == "__main__":
    sys.exit(main())
