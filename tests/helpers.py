"""Data and comparisons that many tests use."""

import os
import subprocess
import sys
import warnings

import numpy as np
from scipy.sparse import csr_array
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


def topics(n, d, k, words, seed=0):
    """Return word counts as a CSR array, and the topics. Each topic ranks the words its own way, by Zipf."""
    rng = np.random.default_rng(seed)
    labels, orders = rng.permutation(n) % k, np.array([rng.permutation(d) for _ in range(k + 1)], np.int32)
    ranks = (float(d) ** rng.random((n, words))).astype(int) - 1
    columns = orders[np.where(rng.random((n, words)) < 0.5, labels[:, None], k), ranks]
    rows = np.arange(n, dtype=np.int32).repeat(words)
    return csr_array((np.ones(n * words, np.float32), (rows, columns.ravel())), (n, d)), labels


def assert_passes_estimator_checks(estimator, **inapplicable):
    """Run check_estimator. Only these, two that scikit-learn fails too, and two that crash may fail."""
    allowed = {
        f"check_sample_weight_equivalence_on_{kind}_data": "repeating rows changes the random draws"
        for kind in ("dense", "sparse")
    }
    for kind in ("array", "matrix") if hasattr(estimator, "predict_proba") else ():
        allowed[f"check_estimator_sparse_{kind}"] = "it takes whatever has predict_proba for a classifier"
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
