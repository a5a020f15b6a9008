"""Builds kernels for the host with g++, and keeps the results on disk."""

import ctypes
import hashlib
import os
import platform
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(tempfile.gettempdir()) / f"gpuclust-emulator-{os.getuid()}" if os.name == "posix" else None
COMMON = ("-std=c++17", "-shared", "-fPIC", "-fcf-protection=none", "-fno-exceptions", "-U_FORTIFY_SOURCE")
KERNEL_FLAGS = (
    *("-O1", "-march=native", "-fno-math-errno", "-fno-strict-aliasing", "-fno-extern-tls-init"),
    *("-fno-gnu-unique", "-fvisibility-inlines-hidden", "-Wl,-Bsymbolic", "-Werror=return-type"),
    *("-fsanitize=alignment,bounds", "-nodefaultlibs", "-lm", "-lc"),
    *("-fexpensive-optimizations", "-ffp-contract=fast"),  # fuses a * b + c, as NVRTC does
)
SANITIZER_FLAGS = ("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0")
ENTRY = """
extern "C" void entry(void** arguments) {{ emulator::call(&{0}, arguments); }}
extern "C" const char* signature() {{ return emulator::signature(&{0}); }}
extern "C" char* anchor() {{ static thread_local char byte; return &byte; }}
"""
# The PTX that is modelled, with % for each operand.
INSTRUCTIONS = {
    "cp.async.ca.shared.global [%], [%], 16;": "copy_async",
    "cp.async.cg.shared.global [%], [%], 16;": "copy_async",
    "cp.async.commit_group;": "commit_copies",
    "cp.async.wait_group %;": "wait_for_copies",
    "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%, %, %, %}, [%];": "load_matrices",
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%, %, %, %}, {%, %, %, %}, {%, %}, {%, %, %, %};": (
        "multiply_add"
    ),
}


class CompileException(Exception):
    """The compiler refused a kernel."""


def modelled(code):
    """Return the code with each `asm` as a call to its model, with the operands in the order cited."""

    def call(statement):
        text = "".join(re.findall(r'"([^"]*)"', statement[1]))
        operands = re.findall(r'"[=+]?\w"\(([^()]*)\)', statement[2])
        cited = ", ".join(operands[int(number)] for number in re.findall(r"%(\d+)", text))
        return f"emulator::{INSTRUCTIONS[re.sub(r'%[0-9]+', '%', text)]}({cited});" + "\n" * statement[
            0
        ].count("\n")

    return re.sub(r'asm volatile\(((?:"[^"]*"\s*)+)(:[^;]*)\);', call, code)


def build(source, flags):
    """Return the path of a shared library. Processes that race each rename a whole file into place."""
    key = hashlib.sha256(repr((source, COMMON, flags, platform.node())).encode()).hexdigest()[:32]
    path = CACHE / f"{key}.so"
    if not path.exists():
        CACHE.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            built = Path(folder) / "built.so"
            command = ["g++", "-x", "c++", "-", *COMMON, *flags, "-o", built]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            if done.returncode:
                raise CompileException(done.stderr)
            built.replace(path)
    return str(path)


@cache
def scheduler():
    source = "".join((HERE / name).read_text() for name in ("scheduler.cpp", "sanitizer.h", "tensor_cores.h"))
    # PyDLL keeps the interpreter's lock, so launches from several threads take turns.
    library = ctypes.PyDLL(build(source, ("-O3", "-march=native")), ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    library.launch.argtypes = [*[ctypes.c_void_p] * 5, *[ctypes.c_int] * 2, ctypes.c_uint64, ctypes.c_bool]
    return library


@cache
def load_kernel(code, expression, sanitize):
    """Return one instantiation's library, and the C++ types of its parameters."""
    scheduler()
    shim = (HERE / "shim.h").read_text().replace("#pragma once", "")
    source = f"{shim}\n#line 1\n{modelled(code)}{ENTRY.format(expression)}"
    library = ctypes.PyDLL(build(source, KERNEL_FLAGS + SANITIZER_FLAGS * sanitize))
    library.signature.restype = ctypes.c_char_p
    library.anchor.restype = ctypes.c_void_p
    listed = re.search(r"A = \{(.*)\}", library.signature().decode())[1]
    return library, [name.replace("__restrict__", "").strip() for name in listed.split(", ") if name]
