"""How a row is shared among centres, given (k, n) squared distances, which are overwritten.

Far centres' shares vanish by underflow, whatever `numpy.seterr` says.
"""

import numpy as np


def _ratios(squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's least squared distance, and that over each of its squared distances.

    The ratios are at most 1, so no power of them overflows. For a row on centres they are 1 there, else 0.
    A row with nothing to compare has NaN for every centre, and counts as lying on them all.
    """
    least = squares.min(axis=0)
    on_center = np.flatnonzero(~(least > 0))
    hits = ~(squares[:, on_center] > 0)
    squares[:, on_center], least[on_center] = 1, 0
    np.divide(least, squares, out=squares)
    squares[:, on_center] = hits
    return least, squares


@np.errstate(under="ignore")
def memberships_of(squares: np.ndarray, m: float, out: np.ndarray) -> None:
    """Write the (k, n) memberships."""
    shares = _ratios(squares)[1]
    if m != 2:
        shares **= 1 / (m - 1)
    np.divide(shares, np.einsum("kn->n", shares), out=out)


@np.errstate(under="ignore")
def pulls_of(squares: np.ndarray, m: float, weights: np.ndarray | None) -> tuple[np.ndarray, float]:
    """Return the (k, n) w u^m, and the rows' part of the objective."""
    least, ratios = _ratios(squares)
    # With s = ratios^(1 / (m − 1)) and S = Σ s: u = s / S, and u^m = s × ratios / S^m.
    shares = ratios if m == 2 else ratios ** (1 / (m - 1))
    summed = np.einsum("kn->n", shares)
    factor = summed**-m if weights is None else summed**-m * weights
    ratios *= shares
    ratios *= factor
    return ratios, float(np.einsum("n,n,n", least, summed, factor))
