"""What the check consists of."""

from dataclasses import dataclass

FEATURES = "tests/cuda/test_features.py"
SCREEN = "tests/cuda/test_screen.py"
# Small cases of every kernel. The features come first, as they reach the most kernels soonest.
_SANITIZED = (FEATURES, SCREEN, "tests/cuda/test_kernels.py", "tests/cuda/test_rows.py", "-m", "gpu")
_OTHERS = ("tests", f"--ignore={FEATURES}", f"--ignore={SCREEN}")


@dataclass(frozen=True)
class Part:
    kind: str
    """"tests" or "benchmark"."""
    arguments: tuple[str, ...]
    """pytest's arguments, or the benchmark's groups of cases."""
    weight: float = 100
    """Its share of the time, against the other parts of a run."""
    job_share: float = 1 / 2
    """The share of the part's time after which one job is stopped."""
    parallel: bool = False
    """Whether several processes share the GPU. That hides compilation, but spoils timings."""
    sanitizer: str | None = None


DEFAULT_PARTS = {
    "features": Part("tests", (FEATURES, SCREEN, "-m", "gpu"), 80, parallel=True),
    "benchmark": Part("benchmark", ("centers", "pairs", "estimators"), 200, job_share=1 / 6),
    "tests": Part("tests", (*_OTHERS, "-m", "gpu and not large"), 90, parallel=True),
    "memcheck": Part("tests", _SANITIZED, 50, job_share=1, parallel=True, sanitizer="memcheck"),
    "racecheck": Part("tests", _SANITIZED, 50, job_share=1, parallel=True, sanitizer="racecheck"),
}
PARTS = {
    **DEFAULT_PARTS,
    **{group: Part("benchmark", (group,), job_share=1 / 4) for group in DEFAULT_PARTS["benchmark"].arguments},
    "huge": Part("benchmark", ("huge",)),
    "large": Part("tests", (*_OTHERS, "-m", "gpu and large")),
    "suite": Part("tests", ("tests",), parallel=True),
}
