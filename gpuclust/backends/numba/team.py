"""Lets threads share short rounds of tasks inside one kernel, since waking one takes longer than a task.

Every member loops: `claim` a task, do it and, if it `is_last` of its round, merge all and `end_round`.
Only the tasks' numbers decide the order of the merge, so no bit depends on the members. No member waits for
another to arrive, and one that waits too long leaves. Whoever ends a round goes on, alone if need be.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from gpuclust.backends.numba.jit import helper, inlined
from gpuclust.host.threads import for_each, free_threads

# A board has a cache line for the open round, one for the count of its finished tasks, and one for each task.
# A task's line holds the last round in which it was claimed.
_LINE = 16
_ROUND, _FINISHED, _TASKS = 0, _LINE, 2 * _LINE
_CLOSED = -1
_PATIENCE = 1 << 21
"""Looks at the board, about a millisecond. A longer wait means that another member has lost its core."""


def _cell(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


@intrinsic
def _read(typing: Any, board: Any, at: Any) -> Any:
    """Return a cell, and see all that was written before it was."""
    return types.int64(board, types.intp), lambda context, builder, signature, values: builder.load_atomic(
        _cell(context, builder, signature, values), "acquire", 8, typ=values[1].type
    )


def _atomic(operation: str) -> Any:
    """Return ``change(board, at, value)``, which applies an LLVM operation and returns what the cell held."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw(operation, _cell(context, builder, signature, values), values[2], "acq_rel")

    @intrinsic
    def change(typing: Any, board: Any, at: Any, value: Any) -> Any:
        return types.int64(board, types.intp, types.int64), generate

    return change


_raise_to, _add = _atomic("max"), _atomic("add")


@inlined
def _task_count(board: np.ndarray) -> int:
    return (len(board) - _TASKS) // _LINE


@helper
def claim(board: np.ndarray, home: int) -> int:
    """Return a task, or −1 to leave. Those from `home` on come first, so their rows stay in one cache."""
    tasks, searched = _task_count(board), 0
    for _ in range(_PATIENCE):
        turn = _read(board, _ROUND)
        if turn == _CLOSED:
            break
        if turn != searched:
            for task in range(home, home + tasks):
                at = _TASKS + task % tasks * _LINE
                if _read(board, at) < turn and _raise_to(board, at, turn) < turn:
                    return task % tasks
            searched = turn
    return -1


@inlined
def is_last(board: np.ndarray) -> bool:
    """Count a finished task, and return whether it was the last of its round."""
    return (_add(board, _FINISHED, 1) + 1) % _task_count(board) == 0


@inlined
def end_round(board: np.ndarray, another: bool) -> None:
    """Open `another` round, or send all members away."""
    _add(board, _ROUND, 1 if another else _CLOSED - _read(board, _ROUND))


def run_team(member: Callable[[np.ndarray, int], object], tasks: int, most_members: int) -> None:
    """Call ``member(board, home)`` on some threads, the calling one among them."""
    board = np.zeros(_TASKS + tasks * _LINE, np.int64)
    board[_ROUND] = 1
    members = min(free_threads(), tasks, most_members) if most_members > 1 else 1
    for_each(lambda number: member(board, number * tasks // members), range(members))
