"""Nearest neighbours by a k-d tree for few features, and by a screening matrix product for many."""

import math
from typing import ClassVar, Self

import numpy as np
from scipy.spatial import cKDTree

from gpuclust.backends.memory import host_result, require_host_memory
from gpuclust.backends.numpy.distances import block_distances, paired_squares, squared_norms
from gpuclust.backends.numpy.flow import NumpyFlow
from gpuclust.backends.numpy.rows import HostRows
from gpuclust.backends.protocol.graph import NEIGHBORS_WAY_OUT, Flow, GraphPrimitives
from gpuclust.backends.space import Distance
from gpuclust.backends.threads import fold, for_each, serial_blas, split_rows

FEW_QUERIES = 128
"""For fewer queries than this, sorting the rows in space costs more than it saves."""
_BLOCK_PAIRS = 1 << 19
_STREAMED_QUERIES = 8192
_STREAMED_VALUES = 1 << 22


class NumpyGraph(HostRows, GraphPrimitives):
    """Searches write distances of the kind ``space.distance`` into arrays that `neighbors` allocates."""

    flow: ClassVar[type[Flow]] = NumpyFlow

    def neighbors(
        self, count: int, queries: Self | None = None, unit: float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        shape, what = ((queries or self).n_rows, count), f"{count:,} neighbours of each row"
        require_host_memory(what, 32 * math.prod(shape), NEIGHBORS_WAY_OUT)
        distances = host_result(shape, self.space.dtype, what, NEIGHBORS_WAY_OUT)
        indices = host_result(shape, np.int32, what, NEIGHBORS_WAY_OUT)
        by_tree = shape[0] >= FEW_QUERIES and self._suits_tree()
        search = self._search_tree if by_tree else self._search_blocks
        parts = self.ranges(1, max(_STREAMED_VALUES // self.n_features, 4 * count))
        if queries and not by_tree and queries.n_rows <= _STREAMED_QUERIES and len(parts) > 1:
            distances[:], indices[:] = self._search_streaming(parts, queries.whole(), count)
        else:
            search(self.whole(), queries.whole() if queries else None, distances, indices)
        if unit != 1:  # the unit alone can be beyond float32
            np.multiply(distances, np.float64(unit), out=distances, casting="same_kind")
        return distances, indices

    def fingerprints(self) -> np.ndarray:
        prints = np.empty(self.n_rows, np.uint64)
        factors = np.random.default_rng(0).integers(2**64, size=self.n_features, dtype=np.uint64) | 1

        def hash_rows(rows: slice) -> None:
            words = np.add(self.block(rows), 0.0, dtype=np.float64).view(np.uint64)  # -0.0 becomes 0.0
            words ^= words >> 32
            words *= factors
            words ^= words >> 29
            prints[rows] = words @ factors

        for_each(hash_rows, self.ranges(self.n_features, 1 << 16))
        return prints

    def _suits_tree(self) -> bool:
        return self.n_features <= max(3, math.log2(self.n_rows) - 6)

    def _search_streaming(
        self, parts: list[slice], queries: np.ndarray, count: int
    ) -> tuple[np.ndarray, ...]:
        """Search each range of rows by itself, so that no copy of all rows is made."""
        shape = len(queries), count

        def search(part: slice) -> tuple[np.ndarray, ...]:
            distances, indices = np.empty(shape, queries.dtype), np.empty(shape, np.int32)
            self._search_blocks(self.block(part), queries, distances, indices)
            return distances, indices + part.start

        def merge(*both: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
            joined = [np.hstack(halves) for halves in zip(*both, strict=True)]
            nearest = np.argsort(joined[0], axis=1, kind="stable")[:, :count]
            return tuple(np.take_along_axis(table, nearest, axis=1) for table in joined)

        return fold(search, parts, merge)

    def _search_tree(
        self, rows: np.ndarray, queries: np.ndarray | None, distances: np.ndarray, indices: np.ndarray
    ) -> None:
        count, kind = distances.shape[1], self.space.distance
        kept = _without_spare_copies(rows, count + 1)
        tree = cKDTree(rows if kept is None else rows[kept], balanced_tree=False, compact_nodes=False)
        # In a tree's order, successive queries walk the same leaves.
        order = tree.indices
        if queries is not None or kept is not None:
            asked = rows if queries is None else queries
            order = cKDTree(asked, leafsize=512, balanced_tree=False, compact_nodes=False).indices
        ranks = range(1, count + 1 + (queries is None))

        def search(part: slice) -> None:
            asking = order[part]
            points = (rows if queries is None else queries).take(asking, axis=0)
            near, found = tree.query(points, ranks, p=1 if kind == Distance.MANHATTAN else 2)
            found = found if kept is None else kept[found]
            if queries is None:
                # A row that is not its own first hit has copies. The first one takes its place.
                late = np.flatnonzero(found[:, 0] != asking)
                found[late] = np.where(found[late] == asking[late, None], found[late, :1], found[late])
                near, found = near[:, 1:], found[:, 1:]
            distances[asking] = near * near if kind == Distance.SQUARED else near
            indices[asking] = found

        for_each(search, split_rows(len(order), max(16, min(len(order) // 2 + 512, 40_000 // count))))

    def _search_blocks(
        self, rows: np.ndarray, queries: np.ndarray | None, distances: np.ndarray, indices: np.ndarray
    ) -> None:
        count, kind = distances.shape[1], self.space.distance
        asking = rows if queries is None else queries
        screen = None if kind == Distance.MANHATTAN or len(asking) <= 4 else _Screen(rows, asking)

        def search(part: slice) -> None:
            block, own = asking[part], part.start if queries is None else None
            found = screen.nearest(block, count, own) if screen else None
            if found is None:
                exact = block_distances(rows, block, kind if kind == Distance.MANHATTAN else Distance.SQUARED)
                found = least_in_columns(exact, count, own)
            distances[part] = np.sqrt(found[0]) if kind == Distance.EUCLIDEAN else found[0]
            indices[part] = found[1]

        with serial_blas():
            for_each(search, split_rows(len(asking), max(32, min(256, _BLOCK_PAIRS // len(rows)))))


def _without_spare_copies(rows: np.ndarray, most: int) -> np.ndarray | None:
    """Return the positions of up to `most` copies of each row, or None if no row seems to have thousands.

    A tree cannot split copies, so each query near them would read them all.
    """
    sample = rows[::251]
    sample = sample[np.lexsort(sample.T)]
    if not (sample[4:] == sample[:-4]).all(axis=1).any():
        return None
    order = np.lexsort(rows.T)
    ordered = rows[order]
    return np.append(order[:most], order[most:][(ordered[most:] != ordered[:-most]).any(axis=1)])


class _Screen:
    """Narrows the search by a float32 matrix product, and measures the contenders directly."""

    def __init__(self, rows: np.ndarray, queries: np.ndarray) -> None:
        self.rows = rows
        self.middle = rows[:: max(1, len(rows) // 32)].mean(axis=0, dtype=np.float64).astype(rows.dtype)
        reach = max(rows.max(), queries.max(), -rows.min(), -queries.min())
        self.scale = 2.0 ** -math.frexp(reach)[1]
        self.rounding = (rows.shape[1] + 8) * float(np.finfo(np.float32).eps)
        self.lifted = self._lift(rows)
        self.norms = squared_norms(self.lifted[:, :-1])
        self.lifted[:, -1] = self.norms * (1 - self.rounding)

    def _lift(self, rows: np.ndarray) -> np.ndarray:
        lifted = np.ones((len(rows), rows.shape[1] + 1), np.float32)
        np.multiply(rows - self.middle, self.scale, out=lifted[:, :-1], casting="same_kind")
        return lifted

    def nearest(self, block: np.ndarray, count: int, own: int | None) -> tuple[np.ndarray, np.ndarray] | None:
        """Return squared distances and row numbers, or None where rounding leaves too many contenders."""
        lifted = self._lift(block)
        norms = squared_norms(lifted[:, :-1])
        lifted[:, :-1] *= -2
        # A score is the squared distance less ‖query‖², to within 2 × rounding × (‖row‖² + ‖query‖²).
        scores = self.lifted @ lifted.T
        bound = _upper_bound(scores, count, own)
        # For the rows that set the bound, ‖row‖² ≤ 2 ‖query‖² + 2 × their squared distance.
        bound += 8 * self.rounding * (norms + np.abs(bound + norms)) + np.float32(1e-30)
        contenders = np.flatnonzero(scores <= bound)
        if len(contenders) > max(scores.size // 16, min(3 * count * len(block), scores.size // 4)):
            return None
        found, asking = np.divmod(contenders, len(block))
        squares = np.empty(len(found), block.dtype)
        for part in split_rows(len(found), (1 << 16) // block.shape[1]):
            squares[part] = paired_squares(self.rows.take(found[part], 0), block.take(asking[part], 0))
        return least_of_lists(asking, found, squares, len(block), count)


def _upper_bound(scores: np.ndarray, count: int, own: int | None) -> np.ndarray:
    """Return a value that `count` entries of each column do not exceed. Column j ignores row ``own + j``."""
    if own is not None:
        np.fill_diagonal(scores[own : own + scores.shape[1]], np.inf)
    # The minima of disjoint groups are different entries, and far fewer to select from.
    groups = min(len(scores), 8 * count + 8)
    minima = scores[: len(scores) - len(scores) % groups].reshape(-1, groups, scores.shape[1]).min(axis=0)
    return np.partition(minima.T, count - 1, axis=1)[:, count - 1]


def least_in_columns(table: np.ndarray, count: int, own: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's least values and their rows. Column j's row ``own + j`` becomes infinite."""
    found, asking = np.divmod(np.flatnonzero(table <= _upper_bound(table, count, own)), table.shape[1])
    return least_of_lists(asking, found, table[found, asking], table.shape[1], count)


def least_of_lists(
    owners: np.ndarray, items: np.ndarray, values: np.ndarray, n_owners: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each owner's `count` least values and their items. A shorter list repeats its last entry."""
    order = np.lexsort((values, owners.astype(np.min_scalar_type(n_owners))))
    sizes = np.bincount(owners, minlength=n_owners)
    picks = order[(np.cumsum(sizes) - sizes)[:, None] + np.minimum(np.arange(count), sizes[:, None] - 1)]
    return values[picks], items[picks]
