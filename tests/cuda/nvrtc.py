"""Compiles kernels as CuPy would. ``python -m tests.cuda.nvrtc [FILE...]`` prints their use of registers."""

import importlib
import pkgutil
import re
import sys
from functools import cache
from pathlib import Path

from gpuclust.backends import cuda
from gpuclust.backends.cuda import runtime
from tests.emulator import missing_tool

ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_120")


def kernel_folder():
    return Path(__file__).parents[2] / "kernels"


@cache
def declared_expressions():
    """Return the instantiations that the back end's modules declare, by file."""
    for module in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}."):
        importlib.import_module(module.name)
    by_file = {}
    for kernel in runtime.Kernel.declared:
        by_file.setdefault(kernel.file, []).extend(kernel.expressions)
    return by_file


def load_nvrtc():
    try:
        from cupy_backends.cuda.libs import nvrtc

        nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        missing_tool(f"NVRTC is needed, from the cuda12 or cuda13 extra: {error}")
    return nvrtc


def compile_file(file, architecture, expressions=None):
    """Return each instantiation's registers, stack, spills, static shared memory, PTX and cubin."""
    nvrtc, expressions = load_nvrtc(), expressions or declared_expressions()[file]
    program = nvrtc.createProgram(runtime.source_of(file), file, [], [])
    try:
        for expression in expressions:
            nvrtc.addNameExpression(program, expression)
        options = [*runtime.OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            lines = nvrtc.getProgramLog(program).splitlines()
            raise AssertionError("\n".join(line for line in lines if "error" in line)) from None
        log, ptx = nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode()
        cubin = {"cubin": nvrtc.getCUBIN(program) + b"\0"}  # CuPy cuts off the last byte, as for a string
        return {name: _report(nvrtc.getLoweredName(program, name), log, ptx) | cubin for name in expressions}
    finally:
        nvrtc.destroyProgram(program)


def _report(symbol, log, ptx):
    entry = log.split(f"Compiling entry function '{symbol}'")[1].split("Compiling entry function")[0]
    patterns = {
        "registers": r"Used (\d+) registers",
        "stack": r"(\d+) bytes stack frame",
        "spilled": r"(\d+) bytes spill stores",
    }
    report = {name: int(re.search(pattern, entry)[1]) for name, pattern in patterns.items()}
    shared = re.search(r"(\d+) bytes smem", entry)
    code = ptx.split(f".entry {symbol}(")[1].split(".entry ")[0]
    return {**report, "shared": int(shared[1]) if shared else 0, "ptx": code}


if __name__ == "__main__":
    for file in sys.argv[1:] or declared_expressions():
        for name, report in compile_file(file, "sm_90").items():
            del report["cubin"]
            wide = len(re.findall(r"ld\.global\S*\.v[24]", report.pop("ptx")))
            print(f"{name:48}", *(f"{key} {value:<5}" for key, value in report.items()), "vector loads", wide)
