"""Reads a kernel's machine code. ``python -m tests.cuda.sass FILE EXPRESSION [--list]`` prints its loops."""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tests.cuda.nvrtc import compile_file
from tests.emulator import missing_tool

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+((?:@!?\w+ )?\s*([A-Z0-9_]+)[^;]*);|^(\.L_\w+):", re.MULTILINE)


@dataclass
class Loop:
    """The instructions from a branch's target to that branch, which jumps back."""

    first: int
    last: int
    own: Counter = field(default_factory=Counter)
    """Opcodes of one turn, without those of inner loops. Both sides of an `if` count."""
    inner: list = field(default_factory=list)

    def walk(self):
        yield self
        for loop in self.inner:
            yield from loop.walk()

    def richest_in(self, opcode):
        """Return the loop, this or an inner one, that has the most of an opcode."""
        return max(self.walk(), key=lambda loop: loop.own[opcode])


@cache
def disassembly(file, expression, architecture="sm_90"):
    cubin = compile_file(file, architecture, [expression])[expression]["cubin"]
    from cuda.pathfinder import find_nvidia_binary_utility  # comes with CuPy

    program = find_nvidia_binary_utility("nvdisasm") or missing_tool("nvdisasm is needed: the test extra.")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(cubin)
        listing = subprocess.run([program, "-c", path], capture_output=True, text=True, check=True).stdout
    # Kernels that are no templates are compiled too.
    name = expression.split("<")[0]
    sections = re.split(r"^\s*\.section\s+\.text\.", listing, flags=re.MULTILINE)
    return next(section for section in sections if section.startswith(f"_Z{len(name)}{name}"))


def loops(file, expression, architecture="sm_90"):
    """Return the whole kernel as a `Loop` of one turn."""
    labels, opcodes, ends = {}, [], {}
    for _, text, opcode, label in _LINE.findall(disassembly(file, expression, architecture)):
        if label:
            labels[label] = len(opcodes)
            continue
        target = re.search(r"\((\.L_\w+)\)", text) if opcode == "BRA" else None
        if target and labels.get(target[1], len(opcodes)) < len(opcodes):
            ends[labels[target[1]]] = len(opcodes)
        opcodes.append(opcode)
    nest = [kernel := Loop(0, len(opcodes))]
    for place, opcode in enumerate(opcodes):
        while nest[-1].last < place:
            nest.pop()
        # A jump back from beyond the enclosing loop returns from a rare path, and makes no loop.
        if place in ends and ends[place] <= nest[-1].last:
            nest[-1].inner.append(loop := Loop(place, ends[place]))
            nest.append(loop)
        nest[-1].own[opcode] += opcode != "NOP"
    return kernel


def _show(loop, depth=0):
    common = ", ".join(f"{count} {opcode}" for opcode, count in loop.own.most_common(12))
    print(f"{'  ' * depth}{16 * loop.first:04x}-{16 * loop.last:04x}: {loop.own.total()} ({common})")
    for inner in loop.inner:
        _show(inner, depth + 1)


if __name__ == "__main__":
    print(disassembly(*sys.argv[1:3])) if "--list" in sys.argv else _show(loops(*sys.argv[1:3]))
