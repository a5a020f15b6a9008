"""NVRTC compiles every declared instantiation, which needs neither a GPU nor a driver."""

import pytest

from gpuclust.backends.cuda import runtime
from tests.cuda.nvrtc import ARCHITECTURES, compile_file, declared_expressions, kernel_folder, load_nvrtc

# Cards before sm_80 use the direct kernels only.
BUILDS = [
    (file, architecture)
    for file in declared_expressions()
    for architecture in ARCHITECTURES
    if architecture != "sm_75" or "mma.sync" not in runtime.source_of(file)
]


@pytest.mark.parametrize(("file", "architecture"), BUILDS)
def test_kernels_compile_without_spills(file, architecture):
    reports = compile_file(file, architecture)
    assert set(reports) == set(declared_expressions()[file])
    assert {name: report["spilled"] for name, report in reports.items() if report["spilled"]} == {}


@pytest.mark.parametrize("file", [file for file, architecture in BUILDS if architecture == "sm_75"])
def test_the_direct_kernels_compile_for_the_oldest_card_that_nvrtc_knows(file):
    first = declared_expressions()[file][:1]
    assert list(compile_file(file, f"sm_{min(load_nvrtc().getSupportedArchs())}", first)) == first


def test_every_kernel_file_is_declared():
    files = {path.name for path in kernel_folder().iterdir() if path.name.endswith(".cu")}
    assert files == set(declared_expressions())
