import numpy as np
import pytest
from scipy.spatial.distance import pdist

from gpuclust import datasets

GENERATORS = [getattr(datasets, name) for name in datasets.__all__]


def centers_of(X, y):
    return np.array([X[y == label].mean(axis=0) for label in range(y.max() + 1)])


@pytest.mark.parametrize("make", GENERATORS)
@pytest.mark.parametrize("n", [1, 3, 7, 1001])
def test_any_size_and_one_result_a_seed(make, n):
    X, y = make(n, random_state=0)
    assert X.shape == (n, 2) and y.shape == (n,) and np.isfinite(X).all()
    again, other = make(n, random_state=0), make(n, random_state=1)
    assert np.array_equal(X, again[0]) and np.array_equal(y, again[1])
    assert not np.array_equal(X, other[0])


@pytest.mark.parametrize("kind", [np.random.RandomState, np.random.default_rng])
def test_generators_serve_as_seeds(kind):
    first, second = (datasets.make_squares(random_state=kind(3))[0] for _ in range(2))
    assert np.array_equal(first, second)


def test_squares_fill_the_corners_and_the_middle():
    X, y = datasets.make_squares(random_state=0)
    assert np.bincount(y).tolist() == [200] * 5
    cells = np.column_stack([y, X // (100 / 3)])
    assert np.unique(cells, axis=0)[:, 1:].tolist() == [[0, 0], [0, 2], [1, 1], [2, 0], [2, 2]]


def test_unbalanced_sizes_follow_the_ratio_and_no_cluster_is_empty():
    sizes = np.bincount(datasets.make_unbalanced(10_000, ratio=50, random_state=0)[1])
    assert sizes[0] / sizes[-1] == pytest.approx(50, rel=0.02)
    assert np.bincount(datasets.make_unbalanced(6, ratio=1e6, random_state=0)[1]).tolist() == [2, 1, 1, 1, 1]


def test_separation_counts_standard_deviations():
    X, y = datasets.make_overlapping(20_000, n_clusters=7, n_features=3, separation=2.5, random_state=0)
    centers = centers_of(X, y)
    assert pdist(centers).min() / (X - centers[y]).std() == pytest.approx(2.5, rel=0.05)


@pytest.mark.parametrize("noise", [0, 0.25, 1])
def test_noise_is_labelled_minus_one(noise):
    assert np.mean(datasets.make_noisy(noise=noise, random_state=0)[1] == -1) == noise


def test_subclusters_lie_nearest_their_partners():
    centers = centers_of(*datasets.make_subclusters(n_clusters=6, random_state=0))
    gaps = np.linalg.norm(centers[:, None] - centers, axis=2)
    assert gaps.argsort(axis=1)[:, 1].tolist() == [1, 0, 3, 2, 5, 4]


@pytest.mark.parametrize(
    "make, name, value",
    [
        (datasets.make_squares, "n_samples", 0),
        (datasets.make_uniform, "n_features", 0),
        (datasets.make_noisy, "noise", 1.5),
        (datasets.make_unbalanced, "ratio", np.nan),
        (datasets.make_overlapping, "separation", 0),
    ],
)
def test_bad_arguments_are_named(make, name, value):
    with pytest.raises(ValueError, match=name):
        make(**{name: value})
