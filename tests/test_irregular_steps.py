"""The steps of the k-means search on sparse and gapped rows, against their dense definitions."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from gpuclust.backends.gapped import GappedSource
from gpuclust.backends.steps.centers import label_rows
from gpuclust.backends.steps.regrouping import cut_clusters, move_locally
from gpuclust.backends.steps.runs import move_centers
from gpuclust.inputs.opening import open_data
from tests.helpers import assert_close, blobs


@pytest.mark.parametrize("k", [5, 37])
@pytest.mark.parametrize("kind", ["sparse", "gapped"])
def test_moves_and_cuts_are_those_of_dense_rows(backend, kind, k):
    X, weights = np.maximum(blobs(150, 19, 3, spread=4)[0], 0), np.random.default_rng(0).uniform(0, 2, 150)
    dense = open_data(X, backend="numpy", sample_weight=weights)
    data = open_data(csr_array(X) if kind == "sparse" else X, backend=backend, sample_weight=weights)
    data = data if kind == "sparse" else GappedSource(data)  # without a gap, partial distances are whole ones
    centers = (X[:k] + X[k : 2 * k] + X[-k:]) / 3
    labels = dense.run(label_rows, centers)
    masses = np.where(np.bincount(labels, minlength=k) > 0, np.bincount(labels, weights, k), np.inf)
    everyone = (np.arange(k)[:, None] + np.arange(k)).astype(np.int32) % k

    found, expected = (rows.run(move_locally, labels, everyone, centers, masses) for rows in (data, dense))
    assert np.array_equal(found[0], expected[0]) and (found[0] != labels).any()
    assert_close(found[1].total, expected[1].total, 1e-10, 1e-10)
    assert_close(found[2], expected[2])
    labels, means = expected[0], move_centers(centers, expected[1], unit_length=False)
    found, expected = (vars(rows.run(cut_clusters, labels, means)) for rows in (data, dense))
    several = np.bincount(labels, minlength=k) > 1  # a lone row is on either side by rounding
    for name in expected:
        assert_close(found[name][several], expected[name][several], 1e-9, 1e-9)
