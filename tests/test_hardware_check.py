"""The hardware check runs from a plain copy, with the declared dependencies and pytest alone."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from benchmarks.gpu.cases import GROUPS
from benchmarks.gpu.report import Report
from benchmarks.gpu.targets import Target
from tests.emulator import missing_tool

ROOT = Path(__file__).parents[1]
NEED_ANOTHER_PACKAGE = {
    "tests/cuda/test_cudf.py": "cudf",
    "tests/cuda/test_imitated_cudf.py": "pandas",
    "tests/cuda/test_torch.py": "torch",
    "tests/test_bfloat16.py": "ml_dtypes",
    "tests/test_dask.py": "dask",
    "tests/test_hdbscan.py": "hdbscan",
    "tests/test_notebooks.py": "nbformat",
    "tests/test_pandas.py": "pandas",
    "tests/test_plot_columns.py": "pandas",
    "tests/test_polars.py": "polars",
    "tests/test_properties.py": "hypothesis",
}


def link_packages(requirements, site, linked):
    """Link installed packages, and those that they need, into a folder."""
    for requirement in map(Requirement, requirements):
        if requirement.name in linked or (requirement.marker and not requirement.marker.evaluate()):
            continue
        linked.add(requirement.name)
        package = distribution(requirement.name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        link_packages(package.requires or [], site, linked)


@pytest.fixture
def rehearse(tmp_path):
    """Run the check where neither gpuclust, git nor compute-sanitizer is installed."""
    if sys.platform != "linux" or not shutil.which("g++"):
        missing_tool("The CUDA emulator needs Linux and g++.")
    venv.create(tmp_path / "venv", symlinks=True)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    link_packages([*declared, "pytest"], next(tmp_path.glob("venv/lib/*/site-packages")), set())
    tools = tmp_path / "venv" / "bin"
    for tool in ("g++", "as", "ld"):  # for the emulator
        (tools / tool).symlink_to(shutil.which(tool))
    for folder in ("benchmarks", "gpuclust", "kernels", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.nb?", "results"))
    for file in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / file, tmp_path)

    def run(*arguments):
        command = [tools / "python", "-m", "tests.hardware", "--rehearse", "--output=out", *arguments]
        environment = os.environ | {"PATH": str(tools), "PYTHONPATH": ""}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert not done.stderr
        return done, list(map(json.loads, (tmp_path / "out" / "check.jsonl").read_text("utf-8").splitlines()))

    return run


def test_a_rehearsal_without_optional_packages_and_tools(rehearse, tmp_path):
    tests = r"wine-dunn_score\]|test_a_singleton_has|test_kernels_compile|test_a_failed_compile"
    done, results = rehearse("--workers=1", rf"--match={tests}|Lloyd, \d+ × 2,|silhouette_score, \d+ × 64")
    assert done.returncode == 3, done.stdout
    lost = {it["name"]: it["reason"].removeprefix("needs ") for it in results if "whole_file" in it}
    assert lost == NEED_ANOTHER_PACKAGE
    others = [it for it in results if "whole_file" not in it and it["outcome"] != "skipped"]
    assert [(it["part"], it["outcome"]) for it in others] == [
        ("features", "passed"),
        *[("benchmark", "passed")] * 4,
        ("tests", "passed"),  # of three back ends, and with neither NVRTC's tests nor the emulator's
        ("memcheck", "not reached"),
        ("racecheck", "not reached"),
    ]
    report = json.loads(next(tmp_path.glob("out/emulator*.json")).read_text("utf-8"))
    assert len(report["cases"]) == 2 and report["commit"] == "unknown"
    for case in report["cases"].values():
        distance = case["peers"]["plain CuPy"]["difference"]
        assert abs(distance) < 1e-3 and f"{distance:+.1e}" in done.stdout


def test_tests_reach_the_gpu_through_the_fixtures_that_mark_them():
    files = {
        path.name for path in ROOT.glob("tests/**/test_*.py") if "cuda_backend" in path.read_text("utf-8")
    }
    assert files == {Path(__file__).name}


def test_no_two_cases_share_a_name():
    names = [case.name for group in GROUPS.values() for case in group(int)]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("peers", "verdict"),
    [
        ({"a": (3.0, 0.1), "b": (2.0, 0.1)}, "met"),
        ({"a": (3.0, 0.1), "b": (1.9, 0.1)}, "missed"),
        ({"a": (3.0, -0.1)}, "missed"),
        ({"other": (9.0, 0.1)}, "unknown"),
    ],
)
def test_a_target_is_judged_by_the_best_rival_that_ran(peers, verdict):
    ran = {name: {"outcome": "passed", "seconds": it[0], "difference": it[1]} for name, it in peers.items()}
    case = {"outcome": "passed", "seconds": 1.0, "peers": ran}
    assert Target(times=2, rivals=("a", "b"), lower_sse=True).verdict(case) == verdict


@pytest.mark.parametrize(("source", "kept"), [("same", "passed"), ("changed", "not reached")])
def test_a_later_run_keeps_only_figures_of_the_same_code(tmp_path, source, kept):
    for code, figures in [
        ("same", {"outcome": "passed", "seconds": 1.0}),
        (source, {"outcome": "not reached"}),
    ]:
        facts = {"name": "a", "case": "a", "target": None, "machine": {"device": "A Card", "source": code}}
        Report(tmp_path, "abc").add(facts | figures)
    assert json.loads((tmp_path / "a-card.json").read_text())["cases"]["a"]["outcome"] == kept
