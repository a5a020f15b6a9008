"""What the indices' public functions share: opening their arguments, and most of their documentation."""

from collections.abc import Callable
from inspect import cleandoc
from typing import Any, TypeVar

from gpuclust.algorithms.indices.partitions import Labelling, Need, Pairs, Partition
from gpuclust.backends.source import Source
from gpuclust.inputs.labels import read_labels
from gpuclust.inputs.opening import open_data

Function = TypeVar("Function", bound=Callable[..., Any])

_PARAMETERS = {
    "X": """X : array-like of shape (n_samples, n_features)
    An array, sparse matrix, memmap, list, frame or device array.""",
    "labels": """labels : array-like of shape (n_samples,)
    Each row's cluster, as any hashable values.""",
    "memberships": """memberships : array-like or sparse array of shape (n_samples, n_clusters)
    How much each row belongs to each cluster. Each row sums to 1.""",
    "ignore_label": """ignore_label : hashable, optional
    Leave out the rows with this label, such as −1 for noise. By default −1 is a label like any other.""",
    "backend": """backend : {"auto", "cuda", "cpu", "numba", "numpy"}, default="auto"
    Where to compute.""",
}


def documented(**parameters: str) -> Callable[[Function], Function]:
    """Return a decorator that expands the docstring's ``{name}`` lines into parameter descriptions."""
    lines = {f"{{{name}}}": text for name, text in (_PARAMETERS | parameters).items()}

    def expand(function: Function) -> Function:
        function.__doc__ = "\n".join(
            lines.get(line, line) for line in cleandoc(function.__doc__ or "").split("\n")
        )
        return function

    return expand


def require_clusters(k: int, n: int) -> None:
    """Raise unless `k` clusters of `n` rows can be compared with one another."""
    if not 1 < k < n:
        raise ValueError(
            f"Number of labels is {k}. Valid values are 2 to n_samples - 1 (inclusive), with "
            f"n_samples={n}: an index needs at least two clusters, and one with more than one row."
        )


def open_partition(X: Any, labels: Any, ignore_label: Any, backend: str, compared: bool = True) -> Partition:
    """Return checked rows in their clusters. If these are to be `compared`, one cluster is too few."""
    data = open_data(X, backend=backend)
    hard = Partition(data, read_labels(labels, data, ignore_label))
    if compared or not hard.k:
        require_clusters(hard.k, hard.n)
    return hard


def checked_pairs(data: Source, labelling: Labelling, needs: Need, among: Any = None) -> Pairs:
    """Return rows in their clusters, ready for an index on all pairs."""
    pairs = Pairs(data, labelling, needs, among)
    require_clusters(pairs.k, pairs.n)
    return pairs
