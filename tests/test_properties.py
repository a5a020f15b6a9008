"""Invariants that hold for any data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from gpuclust import FuzzyCMeans, KMeans
from tests.helpers import assert_close, blobs
from tests.test_flame import assert_solves
from tests.test_metrics import assert_all_indices, rows_in_clusters
from tests.test_neighbors import assert_exact

may_not_converge = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
kinds = st.sampled_from([KMeans, FuzzyCMeans])


@st.composite
def problems(draw, may_round=True):
    """Draw rows, a number of clusters and a seed. Rounded rows are full of ties and duplicates."""
    n, d, k = draw(st.integers(12, 120)), draw(st.sampled_from([1, 2, 5, 17])), draw(st.integers(1, 6))
    seed, dtype = draw(st.integers(0, 999)), draw(st.sampled_from(["f4", "f8"]))
    X, _ = blobs(n, d, 3, draw(st.sampled_from([0.5, 5])), seed, dtype)
    return np.round(X) if may_round and draw(st.booleans()) else X, k, seed


@may_not_converge
@given(problems(), st.floats(1.05, 6))
def test_memberships_sum_to_one_and_the_objective_never_rises(backend, problem, m):
    X, k, seed = problem
    model = FuzzyCMeans(k, m=m, init="random", max_iter=8, random_state=seed).fit(X)
    assert model.memberships_.min() >= 0
    assert_close(model.memberships_.sum(axis=1), 1, 1e-5)
    assert np.all(np.diff(model.objective_history_) <= 1e-5 * model.objective_history_[0] + 1e-20)


@may_not_converge
@given(problems())
def test_the_sse_never_rises(backend, problem):
    X, k, seed = problem
    model = KMeans(k, init="random", n_init=1, refine=False, tol=0, random_state=seed).fit(X)
    errors = [cdist(X, centers, "sqeuclidean").min(axis=1).sum() for centers in model.center_history_]
    assert np.all(np.diff(errors) <= 1e-6 * errors[0])
    assert_close(model.inertia_, errors[-1], 1e-5, 1e-20)


@may_not_converge
@given(problems(), kinds, st.integers(-90, 90))
def test_labels_equal_predict_and_ignore_powers_of_two(backend, problem, kind, exponent):
    X, k, seed = problem
    model = kind(k, init="k-means++", n_init=1, max_iter=6, random_state=seed)
    labels = model.fit_predict(X)
    assert np.array_equal(model.predict(X), labels)
    assert np.array_equal(model.fit_predict(np.ldexp(X, exponent)), labels)


@may_not_converge
@given(problems(may_round=False), kinds)
def test_an_integer_weight_equals_repeating_the_row(backend, problem, kind):
    X, k, seed = problem
    counts = np.append(np.ones(k, int), np.random.default_rng(seed).integers(0, 4, len(X) - k))
    # One Lloyd step from rows of the data cannot empty a cluster.
    model = kind(k, init=X[:k], **({"max_iter": 1} if kind is KMeans else {"max_iter": 4, "m": 2, "tol": 0}))
    weighted = model.fit(X, sample_weight=counts).cluster_centers_, model.objective_
    model.fit(np.repeat(X, counts, axis=0))
    assert_close(weighted[0], model.cluster_centers_, atol=1e-4)
    assert_close(weighted[1], model.objective_, 1e-5)


@may_not_converge
@given(problems(may_round=False), kinds)
def test_backends_agree_from_one_seed(backend, problem, kind):
    X, k, seed = problem
    plain = {"refine": False} if kind is KMeans else {"m": 1.5}
    model, reference = (
        kind(k, init="k-means++", max_iter=5, tol=0, random_state=seed, backend=name, **plain).fit(
            X.astype(float)
        )
        for name in (backend, "numpy")
    )
    assert np.array_equal(model.labels_, reference.labels_)
    assert_close(model.cluster_centers_, reference.cluster_centers_, atol=1e-9)


@given(st.integers(2, 700), st.integers(1, 20), st.integers(1, 40), st.booleans())
def test_neighbours_of_any_shape(n, d, count, own):
    X = np.random.default_rng(n).normal(size=(n, d)).round(1)
    for backend in ("numpy", "numba"):
        assert_exact(X, min(count, n - 1), None if own else X[::2] * 0.9, backend=backend)


@given(
    sizes=st.lists(st.integers(1, 40), min_size=2, max_size=9), d=st.integers(1, 10), seed=st.integers(0, 99)
)
def test_indices_of_any_shape(backend, sizes, d, seed):
    assert_all_indices(*rows_in_clusters([*sizes, 2], d, np.float64, seed), 1e-10)


@given(st.integers(20, 400), st.integers(2, 9), st.integers(3, 19), st.sampled_from(["rank", "distance"]))
def test_flame_of_any_shape(n, d, count, weights):
    for backend in ("numpy", "numba"):
        assert_solves(
            np.random.default_rng(n).normal(size=(n, d)), None, count, backend=backend, weights=weights
        )
