"""NVRTC compiles every declared instantiation, which needs neither a GPU nor a driver."""

import pytest

from tests.cuda.nvrtc import ARCHITECTURES, compile_file, declared_expressions, kernel_folder


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("file", declared_expressions())
def test_kernels_compile_without_spills(file, architecture):
    reports = compile_file(file, architecture)
    assert set(reports) == set(declared_expressions()[file])
    assert {name: report["spilled"] for name, report in reports.items() if report["spilled"]} == {}


def test_every_kernel_file_is_declared():
    files = {path.name for path in kernel_folder().iterdir() if path.name.endswith(".cu")}
    assert files == set(declared_expressions())
