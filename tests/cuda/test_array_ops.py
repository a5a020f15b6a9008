"""The operations on per-row arrays give on a GPU what NumPy and SciPy give."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from gpuclust.backends.steps import array_ops as ops
from gpuclust.backends.switch import executor_of
from tests.emulator import to_device, to_host
from tests.helpers import assert_close


@pytest.fixture
def rng(cuda):
    executor_of("cuda")
    return np.random.default_rng(0)


@pytest.mark.parametrize("operation", [np.add, np.minimum, np.maximum])
def test_short_and_long_segments(rng, operation):
    sizes = rng.permutation([1, 2, 9, 511, 512, 513, 1024, 1025, 1026, 1536, 5000, *rng.integers(1, 20, 300)])
    starts, values = sizes.cumsum() - sizes, rng.normal(size=sizes.sum())
    for kind in (values, (1e6 * values).astype(np.int32)):
        found = to_host(ops.reduce_segments(to_device(kind), to_device(starts), operation))
        assert found.dtype == kind.dtype
        assert_close(found, operation.reduceat(kind, starts), rtol=1e-11)


@pytest.mark.parametrize("n", [1, 700, 300_000])
def test_means_and_sums(rng, n):
    values, group = rng.random(n), 2 * rng.geometric(0.1, n).astype(np.int32)
    assert_close(ops.mean_of(to_device(values)), values.mean(), rtol=1e-13)
    assert_close(ops.deviation_of(to_device(values)), values.std(), rtol=1e-12)
    assert np.array_equal(to_host(ops.sums_by_group(to_device(group))), np.bincount(group))
    sums = to_host(ops.sums_by_group(to_device(group), to_device(values)))
    assert_close(sums, np.bincount(group, values), rtol=1e-12)


def test_row_sums_of_a_view(rng):
    table, weights = rng.random((500, 9), np.float32), rng.random(4)
    view = to_device(table)[:, :4]
    assert_close(to_host(ops.row_sums(view)), table[:, :4].sum(axis=1, dtype=float), rtol=1e-14)
    assert_close(to_host(ops.row_sums(view, to_device(weights))), table[:, :4] @ weights, rtol=1e-14)


@pytest.mark.parametrize("n_pairs", [0, 900, 2000, 9000])
def test_components_and_sums_by_pair(rng, n_pairs):
    pairs, values = rng.integers(2000, size=(2, n_pairs)), rng.random((2, n_pairs))
    assert np.array_equal(to_host(ops.components(*map(to_device, pairs), 2000)), ops.components(*pairs, 2000))
    found = ops.sums_by_pair(*map(to_device, [*pairs // 50, *values]), 40)
    for ours, theirs in zip(found, ops.sums_by_pair(*pairs // 50, *values, 40), strict=True):
        assert_close(to_host(ours), theirs, rtol=1e-14)


def test_a_long_chain_is_one_component(rng):
    chain = rng.permutation(5000)
    assert not to_host(ops.components(to_device(chain[1:]), to_device(chain[:-1]), 5000)).any()


def test_sparse_tables(rng):
    sizes = rng.integers(6, size=200)
    parts = rng.integers(-1, 2, sizes.sum()) * 1.0, rng.integers(7, size=sizes.sum()), ops.bounds_of(sizes)
    ours, theirs = ops.sparse_table(*map(to_device, parts), 7), csr_array(parts, shape=(200, 7))
    rows = rng.integers(200, size=300)
    for table in (ours, theirs):
        table.sum_duplicates()
        table.eliminate_zeros()
    ours, theirs = ops.table_on_host(ours[to_device(rows)]), theirs[rows]
    for name in ("data", "indices", "indptr", "shape"):
        assert np.array_equal(getattr(ours, name), getattr(theirs, name))
