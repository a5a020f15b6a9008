"""The compiled loops of the neighbour search.

Each row keeps its best candidates in a max-heap, ordered by distance and then by row number.
"""

import numpy as np

from gpuclust.backends.numba.boxes import BLOCK_ROWS
from gpuclust.backends.numba.jit import helper, inlined, kernel
from gpuclust.backends.numba.simd import bits, item, lanes, load, lowest_bit, maximum, store
from gpuclust.backends.numba.tiles import distance_to_box, distances_to, distances_to_six


@inlined
def _sink(values: np.ndarray, numbers: np.ndarray, at: int, size: int, value: float, number: int) -> None:
    """Replace the top of the heap that starts at `at`."""
    start, end, hole = np.uint64(at), np.uint64(at + size), np.uint64(at)
    one = np.uint64(1)
    while hole + hole - start + one < end:
        child = hole + hole - start + one
        other = min(child + one, end - one)
        child += np.uint64(
            (values[other] > values[child])
            | ((values[other] == values[child]) & (numbers[other] > numbers[child]))
        )
        if (values[child] < value) | ((values[child] == value) & (numbers[child] < number)):
            break
        values[hole], numbers[hole] = values[child], numbers[child]
        hole = child
    values[hole], numbers[hole] = value, number


@helper
def _offer(
    values: np.ndarray,
    numbers: np.ndarray,
    worst: np.ndarray,
    count: int,
    row: int,
    value: float,
    number: int,
) -> None:
    at = row * count
    if value < worst[row] or (value == worst[row] and number < numbers[at]):
        _sink(values, numbers, at, count, value, number)
        # Nothing beats a full heap of copies, and comparing all their numbers would take quadratic time.
        worst[row] = values[at] if values[at] > 0 else -1


@helper
def _tiles_in_reach(
    tiles: np.ndarray, start: int, stop: int, worst: np.ndarray, box: np.ndarray, manhattan: bool
) -> int:
    """Return a bit for each tile that has a row whose worst candidate is no nearer than the box."""
    found = 0
    for first in range(start, stop, lanes(tiles)):
        gap = distance_to_box(tiles, first * box.shape[1], box, manhattan)
        found |= int(bits(gap <= load(worst, first)) != 0) << ((first - start) // lanes(tiles))
    return found


@kernel
def compare_blocks(
    pairs: np.ndarray,
    tiles: np.ndarray,
    n_queries: int,
    rows: np.ndarray,
    boxes: np.ndarray,
    names: np.ndarray,
    mutual: bool,
    manhattan: bool,
    count: int,
    values: np.ndarray,
    numbers: np.ndarray,
    worst: np.ndarray,
    spare: np.ndarray,
) -> None:
    """For each pair (block of queries, block of rows), offer the rows to the queries.

    If `mutual`, the queries are the rows, and each distance serves both. `worst` is padded with −1.
    """
    d, width = rows.shape[1], lanes(tiles)
    for pair in range(len(pairs)):
        ours, theirs = pairs[pair, 0], pairs[pair, 1]
        start, stop = ours * BLOCK_ROWS, min((ours + 1) * BLOCK_ROWS, n_queries)
        begin, end = theirs * BLOCK_ROWS, min((theirs + 1) * BLOCK_ROWS, len(rows))
        both = mutual and ours != theirs
        asking = _tiles_in_reach(tiles, start, stop, worst, boxes[theirs], manhattan)
        asked = _tiles_in_reach(tiles, begin, end, worst, boxes[ours], manhattan) if both else 0
        if not asking | asked:
            continue
        for first in range(start, stop, width):
            wanted = -1 if asking >> ((first - start) // width) & 1 else asked
            real = (1 << min(width, stop - first)) - 1
            sixes = (end - begin + 5) // 6
            for step in range(sixes):
                # Within a block, the tile's own rows come first: they give the tightest bounds.
                turn = step + ((first - start) // 6 if mutual and not both else 0)
                offset = 6 * (turn - sixes if turn >= sixes else turn)
                if not (wanted >> (offset // width) | wanted >> ((offset + 5) // width)) & 1:
                    continue
                six = distances_to_six(tiles, first * d, rows, begin + offset, manhattan)
                limit, hit = load(worst, first), 0
                for j in range(6):
                    near = six[j] <= maximum(limit, item(worst, begin + offset + j) if both else -1)
                    hit |= int(bits(near) != 0) << j
                if not hit:
                    continue
                for j in range(6):
                    store(spare, j * width, six[j])
                hit &= (1 << min(6, end - begin - offset)) - 1
                while hit:
                    row = begin + offset + lowest_bit(hit)
                    hit &= hit - 1
                    at = (row - begin - offset) * width
                    lanes_hit = bits(load(spare, at) <= load(worst, first))
                    while lanes_hit:
                        lane = lowest_bit(lanes_hit)
                        lanes_hit &= lanes_hit - 1
                        if not mutual or first + lane != row:
                            _offer(values, numbers, worst, count, first + lane, spare[at + lane], names[row])
                    lanes_hit = bits(load(spare, at) <= worst[row]) & real if both else 0
                    while lanes_hit:
                        lane = lowest_bit(lanes_hit)
                        lanes_hit &= lanes_hit - 1
                        _offer(values, numbers, worst, count, row, spare[at + lane], names[first + lane])


@kernel
def compare_cells(
    cells: np.ndarray,
    visitors: np.ndarray,
    queries: np.ndarray,
    tiles: np.ndarray,
    first_tiles: np.ndarray,
    bounds: np.ndarray,
    names: np.ndarray,
    manhattan: bool,
    count: int,
    values: np.ndarray,
    numbers: np.ndarray,
    worst: np.ndarray,
    spare: np.ndarray,
) -> None:
    """For each pair of a cell and a visiting query, offer the cell's rows. The pairs are sorted by cell."""
    d, width, pair = queries.shape[1], lanes(tiles), 0
    while pair < len(cells):
        cell, last = cells[pair], pair
        while last < min(pair + 3, len(cells) - 1) and cells[last + 1] == cell:
            last += 1
        a, b, c, e = (
            visitors[pair],
            visitors[min(pair + 1, last)],
            visitors[min(pair + 2, last)],
            visitors[last],
        )
        for first in range(bounds[cell], bounds[cell + 1], width):
            four = distances_to(
                tiles, (first_tiles[cell] + first - bounds[cell]) * d, queries, (a, b, c, e), manhattan
            )
            for j in range(4):
                store(spare, j * width, four[j])
            for j in range(last + 1 - pair):
                query = visitors[pair + j]
                hits = (
                    bits(load(spare, j * width) <= worst[query])
                    & (1 << min(width, bounds[cell + 1] - first)) - 1
                )
                while hits:
                    lane = lowest_bit(hits)
                    hits &= hits - 1
                    _offer(values, numbers, worst, count, query, spare[j * width + lane], names[first + lane])
        pair = last + 1


@kernel
def empty_heaps(
    values: np.ndarray,
    numbers: np.ndarray,
    start: int,
    stop: int,
    names: np.ndarray,
    root: bool,
    distances: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Write the candidates of some queries, nearest first, into the rows of the result that they name."""
    count = distances.shape[1]
    for query in range(start, stop):
        at = query * count
        for last in range(count - 1, -1, -1):
            distances[names[query], last] = np.sqrt(values[at]) if root else values[at]
            indices[names[query], last] = numbers[at]
            _sink(values, numbers, at, last, values[at + last], numbers[at + last])
