"""How clusters compare with known classes."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack

from gpuclust.plot._clustering import Clustering


class Agreement:
    """Clusters and classes, paired one to one so that most rows agree. Rows of the class −1 do not count."""

    def __init__(self, clustering: Clustering, y_true: Any) -> None:
        self.clusters, self.classes = clustering.groups, clustering.grouped(y_true, "y_true")
        self.classes.rest = "no class"
        if not self.classes.k:
            raise ValueError("y_true is −1 in every row, which means that no class is known.")
        codes = self.clusters.codes, self.classes.codes
        self.counts = csr_array(
            (np.ones(len(codes[0]), np.int64), codes), (len(self.clusters.names), len(self.classes.names))
        )
        self.partners = np.full(len(self.clusters.names), -1)
        """Each cluster's class, or −1."""
        self.partners[: self.clusters.k] = _matching(self.counts[: self.clusters.k, : self.classes.k])
        self.wrong = (self.partners[codes[0]] != codes[1]) & (codes[1] < self.classes.k)
        self._known = self.counts[:, : self.classes.k]

    @property
    def summary(self) -> str:
        """The share of rows that agree, and the adjusted Rand index, which needs no pairing."""
        n = float(self._known.sum())
        both, clusters, classes = (
            float(np.sum(sizes * (sizes - 1.0)))
            for sizes in (self._known.data, self._known.sum(axis=1), self._known.sum(axis=0))
        )
        chance = clusters * classes / max(n * (n - 1), 1)
        most = (clusters + classes) / 2
        rand = 1.0 if most == both else (both - chance) / (most - chance)
        rows = "rows" if self.classes.k == len(self.classes.names) else "rows with a class"
        return f"{_percent(1 - self.wrong.sum() / n)} of {rows} agree; adjusted Rand index {rand:.2f}"

    def partner_title(self, code: int) -> str:
        """Return the name of a paired cluster's class, in words that no one takes for a cluster's number."""
        name = self.classes.names[self.partners[code]]
        return name if isinstance(name, str) and not name.isdigit() else f"class {name}"

    def purity(self, code: int) -> str:
        """Return the share that agrees of a paired cluster's rows with a class."""
        return _percent(self._known[code, self.partners[code]] / self._known[[code]].sum())


def _percent(share: float) -> str:
    """Only all is 100%."""
    return f"{share if share == 1 else min(share, 0.99):.0%}"


def _matching(counts: Any) -> np.ndarray:
    """Return each row's column, or −1, in the pairing of the greatest sum."""
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    k, n_classes = counts.shape
    if not k:
        return np.empty(0, int)
    # Each cluster can also pair with a class of its own, for a gain of nothing. A stored 0 would be no edge.
    gains = csr_array(
        (counts.data + 1.0, counts.indices.astype(np.int32), counts.indptr.astype(np.int32)), counts.shape
    )
    partners = min_weight_full_bipartite_matching(hstack([gains, eye_array(k)], format="csr"), maximize=True)[
        1
    ]
    return np.where(partners < n_classes, partners, -1)
