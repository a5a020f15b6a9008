"""The neighbour search for few features, on enough rows for its second level of boxes."""

import numpy as np
import pytest
from scipy.spatial import cKDTree

from gpuclust.backends.cuda import runtime
from gpuclust.metrics import nearest_neighbors
from tests.cuda.counting import count_calls
from tests.emulator import emulation
from tests.helpers import assert_close, blobs


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize(("n", "d"), [(16_385, 1), (41_000, 2), (33_000, 5)])
def test_scattered_queries_find_rows_in_far_groups(cuda, monkeypatch, n, d, pauses):
    if pauses:
        monkeypatch.setattr(runtime, "work_per_wait", lambda dtype: 1e6)
    X = blobs(n + 140, d, 9, spread=2)[0]
    distances, indices = nearest_neighbors(X[:n], 3, X[n:], backend="cuda")
    expected = cKDTree(X[:n]).query(X[n:], 3)
    assert np.array_equal(indices, expected[1])
    assert_close(distances, expected[0], 1e-12)


def test_rows_among_themselves(cuda):
    X = np.random.default_rng(0).random((25_000, 2))
    assert np.array_equal(nearest_neighbors(X, 2, backend="cuda")[1], cKDTree(X).query(X, [2, 3])[1])


def test_a_block_tests_few_of_the_boxes(monkeypatch):
    launches = count_calls(monkeypatch, ("search_chunks",), "is_near(")
    X = np.random.default_rng(0).random((1_100_000, 2), np.float32)  # more groups than a block has threads
    queries = np.vstack([X[:128] / 100 + corner for corner in (0.2, 0.495, 0.9)])
    with emulation():
        distances = nearest_neighbors(X, 10, queries, backend="cuda")[0]
    assert_close(distances, cKDTree(X, balanced_tree=False).query(queries, 10)[0], 1e-5)
    [(_, tests)] = launches
    assert tests.max() < len(X) / 128 / 5
