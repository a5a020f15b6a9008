"""Data and comparisons that many tests use."""

import os
import subprocess
import sys
import warnings

import numpy as np
from sklearn.utils.estimator_checks import check_estimator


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


def assert_passes_estimator_checks(estimator, **inapplicable):
    """Run check_estimator. Only these checks, and the one that scikit-learn's own KMeans fails, may fail."""
    allowed = {"check_sample_weight_equivalence_on_dense_data": "repeating rows changes the random draws"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = check_estimator(estimator, expected_failed_checks=allowed | inapplicable)
    assert sum(result["status"] == "passed" for result in results) > 30


def run_python(code, **environment):
    """Return what some code prints in a new process."""
    environment = {**os.environ, "GPUCLUST_BACKEND": "", **environment}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, check=True, capture_output=True, text=True
    ).stdout
