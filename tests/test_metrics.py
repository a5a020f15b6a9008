"""The indices of hard labels, against independent references."""

import math
from functools import partial

import numpy as np
import pytest
import sklearn.metrics
from scipy.spatial.distance import cdist

from gpuclust import metrics
from tests.helpers import assert_close, blobs
from tests.index_references import hard_indices, silhouettes


def index_function(name):
    if name == "davies_bouldin_rms":
        return partial(metrics.davies_bouldin_score, scatter="rms")
    return getattr(metrics, name)


def assert_all_indices(X, labels, rtol, reference=None, **options):
    for name, expected in (reference or hard_indices(X, labels)).items():
        actual = index_function(name)(X, labels, **options)
        assert type(actual) is float
        assert actual == pytest.approx(expected, rel=rtol, abs=rtol if "silhouette" in name else 0), name


def rows_in_clusters(sizes, d, dtype, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(rng.permutation(len(sizes)), sizes))
    return (rng.uniform(-3, 3, (len(sizes), d))[labels] + rng.normal(size=(len(labels), d))).astype(
        dtype
    ), labels


@pytest.mark.parametrize("dtype, rtol", [(np.float32, 2e-6), (np.float64, 1e-11)])
@pytest.mark.parametrize("d", [1, 2, 3, 7, 12, 37])
def test_every_index_equals_its_formula(backend, size, dtype, rtol, d):
    # Singletons, many small clusters and several of more than one band, at sizes that fill no tile.
    sizes = [1, 1, 2, *range(3, size(9, 30)), 130, 385, *size([], [401])]
    assert_all_indices(*rows_in_clusters(sizes, d, dtype), rtol)


def test_agrees_with_scikit_learn(backend):
    X, labels = blobs(200, 4, 5, spread=4)
    for name in ("silhouette_score", "silhouette_samples", "davies_bouldin_score", "calinski_harabasz_score"):
        assert_close(getattr(metrics, name)(X, labels), getattr(sklearn.metrics, name)(X, labels), 1e-9)
    sampled = {"sample_size": 50, "random_state": 3}
    expected = sklearn.metrics.silhouette_score(X, labels, **sampled)
    assert_close(metrics.silhouette_score(X, labels, **sampled), expected, 1e-9)
    per_row = metrics.silhouette_samples(X, labels, **sampled)
    assert np.isfinite(per_row).sum() == 50
    assert_close(np.nanmean(per_row), expected, 1e-9)


@pytest.mark.parametrize("metric", ["cityblock", "sqeuclidean", "cosine", "correlation"])
@pytest.mark.parametrize("d", [3, 20])
def test_silhouettes_under_other_metrics(backend, size, metric, d):
    X, labels = blobs(size(90, 900), d, 3, spread=5)
    assert_close(
        metrics.silhouette_samples(X, labels, metric=metric), silhouettes(X, labels, metric), 0, 1e-11
    )


def test_silhouettes_of_precomputed_distances():
    X, labels = blobs(60, 3, 4, spread=5)
    given = partial(metrics.silhouette_samples, cdist(X, X), labels, metric="precomputed")
    assert_close(given(), silhouettes(X, labels), 0, 1e-12)
    assert_close(given(ignore_label=0)[labels > 0], silhouettes(X[labels > 0], labels[labels > 0]), 0, 1e-12)
    with pytest.raises(ValueError, match="square"):
        metrics.silhouette_score(X, labels, metric="precomputed")


def test_a_singleton_has_silhouette_zero(backend):
    assert_close(metrics.silhouette_samples([[0], [1], [10]], [1, 1, 3]), [0.9, 8 / 9, 0])


def test_objectives_with_plain_distances_match_the_thesis(backend):
    X = np.vstack([[[0, 0], [1, 2]], np.full((18, 2), 50)])
    labels = [0] * 2 + [1] * 18
    values = [f(X, labels, False) for f in (metrics.sse, metrics.variance, metrics.weighted_inertia)]
    assert_close(values, [2.236068, 1.118034, 0.223607], 1e-6)


def test_unscaled_score_function_depends_on_the_units(backend):
    X, labels = np.array([[0.0], [2], [10], [14]]), [0, 0, 1, 1]
    lead = 5.5 / 2 - 3
    for unit in (1, 100):
        expected = -math.expm1(-math.exp(lead * unit))
        assert_close(metrics.score_function(X * unit, labels, scale=False), expected)
    assert metrics.score_function(X[[0, 0, 2, 2]] * 1e6, labels, scale=False) == 1


def test_ignored_rows_count_for_nothing(backend):
    X, labels = blobs(120, 3, 4, spread=3)
    labels -= 1
    X[labels == -1] *= 50
    assert_all_indices(X, labels, 1e-10, hard_indices(X[labels >= 0], labels[labels >= 0]), ignore_label=-1)
    assert np.array_equal(np.isnan(metrics.silhouette_samples(X, labels, ignore_label=-1)), labels == -1)
    assert metrics.sse(X, labels, ignore_label="absent") == metrics.sse(X, labels)


def test_the_table_names_every_index_once():
    functions = {name.removesuffix("_score") for name in metrics.__all__}
    others = {"INDICES", "silhouette_samples", "pairwise_distances", "nearest_neighbors"}
    assert functions - others == set(metrics.INDICES)
