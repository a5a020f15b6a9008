"""The Numba back end: the NumPy back end with its hot loops compiled."""
