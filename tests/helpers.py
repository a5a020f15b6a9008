"""Data and comparisons that many tests use."""

import numpy as np


def assert_close(actual, expected, rtol=1e-7, atol=0.0):
    """Like assert_allclose, but NaN never passes and shapes must match."""
    assert np.ndim(expected) == 0 or np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def blobs(n, d, k, spread=1.0, seed=0, dtype=np.float64):
    """Return Gaussian clusters of equal size around centres in [-10, 10]^d, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(n) % k
    X = rng.uniform(-10, 10, (k, d))[labels] + spread * rng.standard_normal((n, d))
    return X.astype(dtype), labels
