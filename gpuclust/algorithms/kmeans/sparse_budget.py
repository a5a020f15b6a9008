"""The budget of a k-means search on text and other wide, sparse rows."""

from gpuclust.algorithms.kmeans.budget import Budget
from gpuclust.backends.source import Source

_CENTER_PASSES = 16
"""The host's passes over the centres' values in a step cost as much as this many multiply-adds each."""


class SparseBudget(Budget):
    """A document is the only one in its cluster with some of its words, so it holds its centre to itself.

    Lloyd's algorithm then stops at once, whatever k is, and only Hartigan's rule moves the rows.
    """

    @property
    def candidates(self) -> int:
        """Sparse rows meet all centres. Only the partners of a merge need to be known."""
        return 5 * (self.k > 1)

    def _work(self, centers: int) -> float:
        return super()._work(self.k)


def budget_for(data: Source, k: int, effort: float) -> Budget:
    """Return what a search for `k` centres among these rows may spend."""
    if not data.is_large_and_sparse:
        return Budget(data.n_rows, data.n_features, k, effort)
    return SparseBudget(
        data.n_rows, data.row_values + _CENTER_PASSES * data.n_features // data.n_rows, k, effort
    )
