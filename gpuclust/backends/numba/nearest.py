"""Compiled loops that assign rows to centres and sum them by cluster. Empty `weights` stand for all ones."""

from functools import lru_cache
from typing import Any

import numpy as np

from gpuclust.backends.numba.jit import helper, inlined, kernel
from gpuclust.backends.numba.simd import (
    bits,
    consecutive,
    fma,
    item,
    lanes,
    load,
    load_first,
    lowest_bit,
    maximum,
    minimum,
    per_line,
    prefetch,
    splat,
    store,
    store_first,
    total,
    where,
)
from gpuclust.backends.numba.tiles import distances_to_four, fill_tile, read_ahead
from gpuclust.host.screen import distance_rounding

_SCALAR_FEATURES = 6
"""Up to this many features, a row is too short to gain from vectors."""


@inlined
def nearest_in_tile(tile: np.ndarray, centers: np.ndarray) -> Any:
    """Return each row's least squared distance, and the number of that centre."""
    best, label = splat(tile, np.inf), splat(tile, -1)
    for center in range(0, len(centers), 4):
        # Past the end the last centre is repeated, which is no nearer.
        four = distances_to_four(tile, 0, centers, center, False)
        for j in range(4):
            label = where(four[j] < best, center + j, label)
            best = minimum(four[j], best)
    return best, label


@inlined
def keep_two(state: Any, squares: Any, numbers: Any) -> Any:
    """Update each lane's least value, its second least, and the number of the least: the first on a tie."""
    best, second, label = state
    return (
        minimum(squares, best),
        minimum(second, maximum(squares, best)),
        where(squares < best, numbers, label),
    )


@kernel
def nearest_centers(
    rows: np.ndarray, centers: np.ndarray, labels: np.ndarray, squares: np.ndarray, tile: np.ndarray
) -> None:
    """Write labels and, unless `squares` is empty, the least squared distances.

    A row at no finite distance from any centre gets the label -1.
    """
    for first in range(0, len(rows), lanes(rows)):
        fill_tile(rows, first, tile, 0)
        best, label = nearest_in_tile(tile, centers)
        store_first(labels, first, label, len(rows) - first)
        if len(squares):
            store_first(squares, first, best, len(rows) - first)


@inlined
def _row_squares(rows: np.ndarray, row: int, centers: np.ndarray, numbers: Any) -> Any:
    """Return one row's squared distances to four centres, in their dtype, with a feature in each lane."""
    d, width = rows.shape[1], lanes(centers)
    a = b = c = e = splat(centers, 0)
    whole = d - d % width
    for f in range(0, whole, width):
        read_ahead(rows, row * d + f)
        x = load_first(rows, row * d + f, width, centers)
        a = _add_square(a, x - load(centers, numbers[0] * d + f))
        b = _add_square(b, x - load(centers, numbers[1] * d + f))
        c = _add_square(c, x - load(centers, numbers[2] * d + f))
        e = _add_square(e, x - load(centers, numbers[3] * d + f))
    if whole < d:
        read_ahead(rows, row * d + whole)
        x = load_first(rows, row * d + whole, d - whole, centers)
        a = _add_square(a, x - load_first(centers, numbers[0] * d + whole, d - whole, centers))
        b = _add_square(b, x - load_first(centers, numbers[1] * d + whole, d - whole, centers))
        c = _add_square(c, x - load_first(centers, numbers[2] * d + whole, d - whole, centers))
        e = _add_square(e, x - load_first(centers, numbers[3] * d + whole, d - whole, centers))
    return total(a), total(b), total(c), total(e)


@inlined
def _add_square(sums: Any, gap: Any) -> Any:
    return fma(gap, gap, sums)


@helper
def _nearer_in_a_tile(rows: np.ndarray, row: int, centers: np.ndarray, rival: int, holder: int) -> bool:
    """Return whether `rival` is nearer than `holder`, by sums that round exactly as a tile's do."""
    d, to_rival, to_holder = rows.shape[1], splat(rows, 0), splat(rows, 0)
    for f in range(d):
        x = splat(rows, item(rows, row * d + f))
        to_rival = _add_square(to_rival, x - item(centers, rival * d + f))
        to_holder = _add_square(to_holder, x - item(centers, holder * d + f))
    return bits(to_rival < to_holder) != 0


@helper
def nearest_listed(
    rows: np.ndarray,
    row: int,
    centers: np.ndarray,
    listed: np.ndarray,
    count: int,
    errors: tuple[float, float],
) -> tuple[int, float, int]:
    """Return what `nearest_centers` would choose among the first `count` of the ascending numbers `listed`.

    Also return its `own_square`, and the cost of near-ties, in a tile's comparisons of one row and centre.
    `errors` bound the relative and absolute gap of two squares that a tile could order otherwise.
    """
    label, best, spent = -1, np.inf, 0
    for first in range(0, count, 4):
        i, j, g, h = consecutive(first, count, 4)
        numbers = item(listed, i), item(listed, j), item(listed, g), item(listed, h)
        four = _row_squares(rows, row, centers, numbers)
        for at in range(4):
            if first + at == count:
                break
            nearer = four[at] < best
            if abs(four[at] - best) <= min(four[at], best) * errors[0] + errors[1]:
                nearer, spent = (
                    _nearer_in_a_tile(rows, row, centers, numbers[at], label),
                    spent + 3 * lanes(rows),
                )
            label, best = numbers[at] if nearer else label, four[at] if nearer else best
    return label, best, spent


@inlined
def outspent(spent: int, rows_done: int, k: int) -> bool:
    """Return whether close calls cost so much, as with repeated centres, that tiles are faster."""
    return 2 * spent > (rows_done + 1024) * (k + 4)


@kernel
def nearest_by_rows(
    rows: np.ndarray,
    centers: np.ndarray,
    numbers: np.ndarray,
    errors: tuple[float, float],
    labels: np.ndarray,
    squares: np.ndarray,
) -> int:
    """Write labels and `own_squares` for so few centres that tiles would cost most. Return the rows done."""
    spent = 0
    for row in range(len(rows)):
        labels[row], squares[row], cost = nearest_listed(rows, row, centers, numbers, len(numbers), errors)
        spent += cost
        if outspent(spent, row, len(centers)):
            return row + 1
    return len(rows)


@lru_cache
def tie_errors(d: int, dtype: np.dtype) -> tuple[float, float]:
    """Return the `errors` of `nearest_listed`: two squares of a tile, and two of a row's shorter sums."""
    return distance_rounding(d, dtype) + distance_rounding(d // 8, dtype), d * float(np.finfo(dtype).tiny)


@inlined
def own_square(rows: np.ndarray, row: int, centers: np.ndarray, label: int) -> Any:
    """Return a row's squared distance to one centre, in the centres' dtype."""
    d = rows.shape[1]
    if d > _SCALAR_FEATURES:
        return _row_squares(rows, row, centers, (label, label, label, label))[0]
    square = (item(rows, row * d) - item(centers, label * d)) ** 2
    for f in range(1, d):
        square += (item(rows, row * d + f) - item(centers, label * d + f)) ** 2
    return square


@kernel
def own_squares(rows: np.ndarray, centers: np.ndarray, labels: np.ndarray, squares: np.ndarray) -> None:
    """Write each row's squared distance to the centre that its label names."""
    for row in range(len(rows)):
        squares[row] = own_square(rows, row, centers, item(labels, row))


@kernel
def sum_scatter(rows: np.ndarray, labels: np.ndarray, centers: np.ndarray, sums: np.ndarray) -> None:
    """Add each row's distance to its own centre, and its square, to the (k, 2) `sums`."""
    for row in range(len(rows)):
        label = np.uint32(item(labels, row))
        square = own_square(rows, row, centers, label)
        sums[label, 0] += np.sqrt(square)
        sums[label, 1] += square


@kernel
def tally(labels: np.ndarray, squares: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Add each cluster's weight and cost to the (k, 2) `sums`."""
    for row in range(len(labels)):
        label, square = np.uint32(labels[row]), np.float64(squares[row])
        weight = weights[row] if len(weights) else 1.0
        sums[label, 0] += weight
        sums[label, 1] += weight * square


@inlined
def add_row(rows: np.ndarray, row: int, weight: float, sums: np.ndarray, label: int) -> None:
    d, cluster, width = rows.shape[1], np.uint32(label), lanes(sums)
    whole = d - d % width
    for f in range(0, whole, width):
        at = cluster * (d + 1) + f
        store(sums, at, fma(load_first(rows, row * d + f, width, sums), weight, load(sums, at)))
    # Bounded by the width, so that the compiler does not spend time vectorising it.
    for f in range(width):
        if whole + f == d:
            break
        sums[cluster, np.uintp(whole + f)] += weight * item(rows, row * d + whole + f)
    sums[cluster, d] += weight


@inlined
def moved_lanes(labels: np.ndarray, new_labels: np.ndarray, first: int) -> int:
    """Return which of a vector of labels differ, as `bits`."""
    count = len(labels) - first
    return bits(load_first(labels, first, count, labels) != load_first(new_labels, first, count, labels))


@inlined
def prefetch_moved(
    rows: np.ndarray, labels: np.ndarray, new_labels: np.ndarray, start: int, stop: int
) -> None:
    """Ask for the rows of a range that moved. Bounds and screens label rows without reading them."""
    d = rows.shape[1]
    for first in range(start, stop if d >= 8 and item(labels, start) >= 0 else start, lanes(labels)):
        moved = moved_lanes(labels, new_labels, first)
        while moved:
            for f in range(0, min(d + 4, 128), per_line(rows)):
                prefetch(rows, (first + lowest_bit(moved)) * d + f)
            moved &= moved - 1


@kernel
def move_rows(
    rows: np.ndarray, weights: np.ndarray, labels: np.ndarray, new_labels: np.ndarray, sums: np.ndarray
) -> None:
    """Move the rows whose label changed between the (k, d + 1) sums of w x and w.

    Label -1 is no cluster. With empty `labels`, every row is just added.
    """
    for row in range(len(labels), len(rows)):
        add_row(rows, row, item(weights, row) if len(weights) else 1.0, sums, item(new_labels, row))
    for start in range(0, len(labels), 512):
        stop = min(start + 512, len(rows))
        prefetch_moved(rows, labels, new_labels, start, stop)
        for first in range(start, stop, lanes(labels)):
            moved = moved_lanes(labels, new_labels, first)
            while moved:
                row = first + lowest_bit(moved)
                moved &= moved - 1
                weight = item(weights, row) if len(weights) else 1.0
                if item(labels, row) >= 0:
                    add_row(rows, row, -weight, sums, item(labels, row))
                add_row(rows, row, weight, sums, item(new_labels, row))
                labels[row] = item(new_labels, row)


@kernel
def apply_moves(moves: np.ndarray, sums: np.ndarray, peaks: np.ndarray) -> bool:
    """Add `moves` to `sums`. Return whether some sum has shrunk so far that its rounding errors matter."""
    eroded = False
    d = sums.shape[1] - 1
    for cluster in range(len(sums)):
        sizes = splat(sums, 0)
        for f in range(0, d + 1, lanes(sums)):
            at = cluster * (d + 1) + f
            updated = load_first(sums, at, d + 1 - f, sums) + load_first(moves, at, d + 1 - f, sums)
            store_first(sums, at, updated, d + 1 - f)
            sizes += abs(load_first(sums, at, d - f, sums))
        for column, size in enumerate((total(sizes), sums[cluster, d])):
            peaks[cluster, column] = max(peaks[cluster, column], size)
            eroded |= peaks[cluster, column] > 4096 * size
    return eroded
