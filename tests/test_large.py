"""Cases too large for every run: ``pytest -m large``. They need about 12 GB."""

import subprocess
import sys

import numpy as np
import pytest

from gpuclust import FuzzyCMeans, KMeans, available_backends, metrics
from gpuclust.backends.steps.seeding import seed_plus_plus
from gpuclust.inputs.opening import open_data
from tests.helpers import assert_close

pytestmark = pytest.mark.large
FAST = [
    pytest.param(name, marks=pytest.mark.gpu if name == "cuda" else ())
    for name in available_backends()
    if name != "numpy"
]
fast = pytest.mark.parametrize("name", FAST)


@pytest.mark.parametrize("name", [*FAST, "numpy"])
def test_sums_counts_and_draws_of_tens_of_millions_of_float32_rows(name):
    n = 40_000_001
    X = np.random.default_rng(0).random((n, 1), np.float32) + np.float32(3)
    mean, variance = X.mean(dtype=float), X.var(dtype=float)
    model = KMeans(1, init=X[:1], backend=name).fit(X)
    assert_close(model.cluster_centers_[0, 0], mean, 1e-7)
    assert_close(model.inertia_, n * variance, 1e-6)
    assert_close(FuzzyCMeans(1, init=X[:1], backend=name).fit(X).objective_, n * variance, 1e-6)
    first = open_data(X, backend=name).run(seed_plus_plus, np.array([[[(n - 2.5) / n]]]))
    assert first.tolist() == [[n - 3]]


@fast
def test_more_than_two_billion_values(name):
    X = np.zeros((2**31 // 100 + 1000, 100), np.float32)
    X[-500:] = 1
    model = KMeans(2, random_state=0, backend=name).fit(X)
    assert np.array_equal(np.flatnonzero(model.labels_), np.arange(len(X) - 500, len(X)))
    assert_close(metrics.r_squared_score(X, model.labels_, backend=name), 1)


@fast
def test_more_than_two_billion_memberships_and_distances(name):
    X = np.random.default_rng(0).random((2**31 // 1000 + 1000, 2), np.float32)
    model = FuzzyCMeans(1000, m=2, init=X[:1000], max_iter=1, keep_memberships=False, backend=name).fit(
        X[:5000]
    )
    for call in (model.predict_proba, lambda rows: metrics.pairwise_distances(rows, X[:1000], backend=name)):
        assert_close(call(X)[-2000:].copy(), call(X[-2000:]), 1e-5)


def test_refusals_need_no_memory():
    code = """
import resource, numpy as np, pytest, gpuclust
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
for shape, k in [((2**41, 2), 2), ((10**4, 2**21), 2), ((2**22, 2), 2**21), ((2**22, 2**11), 2**20)]:
    with pytest.raises(ValueError, match="limit|n_clusters"):
        gpuclust.KMeans(k).fit(np.broadcast_to(np.float32(1), shape))
with pytest.raises(MemoryError, match="6.40 GB"):
    gpuclust.metrics.pairwise_distances(np.zeros((40_000, 2), np.float32), backend="numpy")
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
