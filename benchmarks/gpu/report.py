"""Prints each measurement as it comes, and keeps <card>.json up to date."""

import json
import re

from benchmarks.common import print_header, print_row, seconds
from benchmarks.gpu.targets import Target, speed_up

_ELSEWHERE = ("name", "case", "baseline", "machine", "target", "log", "job_seconds")
_TIMES = ("seconds", "step_seconds", "host_seconds", "first_seconds")
_TITLES = (
    "Case",
    "Call",
    "Step",
    "From the host",
    "First call",
    "Floor",
    "Our speed-up",
    "Answer against ours",
)


def _beside(case, name):
    """Return the cells of our speed-up over a baseline, and of how far its answer lies from ours."""
    peer = case["peers"][name]
    ratio = speed_up(case, name, peer)
    return f"{ratio:.3g}×" if ratio else "", f"{peer['difference']:+.1e}" if "difference" in peer else ""


def _reached(case, target):
    if case.get("outcome") != "passed":
        return case.get("outcome", "not run")
    step = case.get("step_seconds")
    terms = [f"{seconds(step)} a step" if step else seconds(case["seconds"])]
    if target.share_of_floor and "share_of_floor" in case:
        terms.append(f"{case['share_of_floor']:.0%} of the floor")
    for name in target.rivals:
        if case["peers"].get(name, {}).get("outcome") == "passed":
            ratio, distance = _beside(case, name)
            terms.append(f"{ratio} {name} (answer {distance})")
    return ", ".join(terms)


class Report:
    def __init__(self, folder, commit):
        self.folder, self.commit = folder, commit
        self.content, self.targets, self.absent = None, {}, set()

    def _open(self, machine):
        """Begin the report, keeping what earlier runs measured of the same code."""
        self.path = self.folder / f"{re.sub('[^a-z0-9]+', '-', machine['device'].lower())}.json"
        earlier = json.loads(self.path.read_text(encoding="utf-8")) if self.path.exists() else {}
        cases = earlier["cases"] if earlier.get("source") == machine["source"] else {}
        self.content = {**machine, "commit": self.commit, "cases": cases}
        self.folder.mkdir(parents=True, exist_ok=True)
        print(machine["device"])
        print_header(*_TITLES)

    def add(self, result):
        if self.content is None:
            self._open(result["machine"])
        case = self.content["cases"].setdefault(result["case"], {"peers": {}})
        if result["target"]:
            self.targets[result["case"]] = Target(**result["target"])
        figures = {key: value for key, value in result.items() if key not in _ELSEWHERE}
        name = result.get("baseline")
        earlier = case["peers"].get(name, {}) if name else case
        if result["outcome"] not in ("skipped", "cut short", "not reached") or "outcome" not in earlier:
            if name:
                case["peers"][name] = figures
            else:
                case = self.content["cases"][result["case"]] = {**figures, "peers": case["peers"]}
        if target := self.targets.get(result["case"]):
            case |= {"target": str(target), "verdict": target.verdict(case)}
        self._save()
        self._print(result, case)

    def _save(self):
        draft = self.path.with_suffix(".part")  # an interrupted write must not lose the earlier cases
        draft.write_text(json.dumps(self.content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        draft.replace(self.path)

    def _print(self, result, case):
        if result["outcome"] == "passed":
            times = [seconds(result[key]) if result.get(key) else "" for key in _TIMES]
            share = f"{result['share_of_floor']:.0%}" if "share_of_floor" in result else ""
            beside = _beside(case, result["baseline"]) if "baseline" in result else ("", "")
            print_row(result["name"], *times, share, *beside)
        elif result["outcome"] == "skipped":
            self.absent.add(result["baseline"])
        elif result["outcome"] != "not reached":
            print_row(result["name"], f"{result['outcome']}: {result['reason'][:120]}", *[""] * 6)

    def print_targets(self):
        if self.targets:
            print_header("Case", "Target", "Reached", "Verdict")
        for name, target in self.targets.items():
            case = self.content["cases"][name]
            print_row(name, target, _reached(case, target), case["verdict"])
        if self.absent:
            print(f"\nNot installed: {', '.join(sorted(self.absent))}.")
        if self.content:
            print(f"\nThe benchmark's figures are in {self.path}.")
