"""The fuzzy step's own paths: every size of group, the quick sums and their fallback, and its cost."""

import numpy as np
import pytest

from gpuclust.backends.cuda import shapes
from gpuclust.backends.steps.fuzzy import fuzzy_sums
from gpuclust.inputs.opening import open_data
from tests.cuda.sass import loops
from tests.helpers import assert_close, blobs


@pytest.fixture(autouse=True)
def one_range(monkeypatch):
    monkeypatch.setattr(shapes, "MOST_RANGES", 1)


def plain_sums(X, centers, m, weights):
    """Return the pulls, their sums of offsets, and J, by the formula in float64."""
    offsets = X[:, None].astype(float) - centers
    squares = (offsets**2).sum(axis=2)
    nearest = squares.min(axis=1, keepdims=True)
    shares = np.divide(nearest, squares, out=np.ones_like(squares), where=squares > nearest) ** (1 / (m - 1))
    pulls = weights[:, None] * (shares / shares.sum(axis=1, keepdims=True)) ** m
    return pulls.sum(axis=0), np.einsum("ij,ijf->jf", pulls, offsets), (pulls * squares).sum()


def assert_right(X, centers, m, weights=None, rtol=2e-5):
    data = open_data(X, backend="cuda", sample_weight=weights)
    X, centers = data.take(np.arange(len(X))), data.space.rows_to_working(centers)
    sums = data.run(fuzzy_sums, centers[None], m)
    pulls, moves, objective = plain_sums(X, centers, m, data.weights_of(np.arange(len(X))))
    assert_close(sums.weight[0], pulls, rtol)
    assert_close(sums.objective[0], objective, rtol)
    moved = sums.total[0] - sums.weight[0, :, None] * centers
    assert (np.abs(moved - moves) <= rtol * pulls[:, None] * np.ptp(X, axis=0).max()).all()


@pytest.mark.parametrize("m", [2, 1.3])
@pytest.mark.parametrize("k", [1, 4, 5, 9, 19, 22, 37, 43, 64, 67, 128, 129, 200])
def test_groups_of_every_size(cuda, k, m):
    X = blobs(700 + k, 3, 5, spread=3, dtype="float32")[0]
    assert_right(X[k:], X[:k], m)


@pytest.mark.parametrize(("dtype", "d", "k"), [("float32", 2, 125), ("float32", 15, 70), ("float64", 9, 40)])
def test_several_runs_of_which_one_falls_back(cuda, dtype, d, k):
    X = blobs(9000 + k, d, 5, spread=3, dtype=dtype)[0]
    X[5000] = X[0] = X[1]
    assert_right(X[k:], X[:k], 2, rtol=2e-5 if dtype == "float32" else 1e-11)


@pytest.mark.parametrize("k", [6, 140])
@pytest.mark.parametrize("m", [2, 1.01, 50])
def test_rows_on_centres_pull_no_other(cuda, k, m):
    centers = blobs(k, 2, 3, dtype="float32")[0]
    centers[1] = centers[0]
    assert_right(centers[np.arange(400) % (k - 1)], centers, m, rtol=1e-4)


@pytest.mark.parametrize("d", [2, 20])
@pytest.mark.parametrize("m", [2, 50])
def test_weights_far_below_float32(cuda, d, m):
    X, rng = blobs(600, d, 3, dtype="float32")[0], np.random.default_rng(0)
    weights = 1e-45 * rng.random(600) * (np.arange(600) > 300)
    weights[0] = 1  # on a centre, so it pulls no other
    assert_right(X, X[:5], m, weights, rtol=1e-4)


@pytest.mark.parametrize("m", [2, 1.5])
def test_squares_at_the_ends_of_float32(cuda, m):
    X = np.random.default_rng(0).random((500, 2), np.float32) * np.float32(2.0**-36)
    X[-1] = 2.0**47
    centers = np.vstack([np.nextafter(X[:1], 1)] * 7 + [X[1:3], X[-1:] / 2])
    assert_right(X, centers, m, rtol=1e-4)


def test_a_sum_of_shares_too_large_to_invert(cuda):
    X = np.random.default_rng(0).random((2000, 2), np.float32)
    X[0] = 0
    assert_right(X, np.float32([[1.5 * 2.0**-63, 0]] * 4 + [[0.5, 0.5]]), 2)


@pytest.mark.parametrize(("d", "most"), [(2, 22), (16, 61)])
def test_instructions_a_pair(d, most):
    # The quick loop comes first. It takes a reciprocal for each of its four centres, and one for each row.
    kernel = loops("fuzzy.cu", f"fuzzy_step_points<float, {d}, false>")
    quick, safe = [loop for loop in kernel.walk() if loop.own["SHFL"] and loop.own["LDS"] and not loop.inner]
    pairs = 4 * quick.own["MUFU"] / 5
    assert quick.own["FFMA"] >= (2 * d - 1) * pairs
    assert quick.own.total() / pairs <= most
    assert not [opcode for opcode in quick.own + safe.own if opcode.startswith(("D", "F2F"))]
