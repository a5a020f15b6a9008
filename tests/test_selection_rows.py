"""The rows as a search sees them: rounded values, principal axes, neighbours and the gap's references."""

import numpy as np
import pytest
from sklearn import cluster
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.neighbors import NearestNeighbors

from gpuclust import BestK, FuzzyCMeans, KMeans, datasets, plot
from gpuclust.algorithms.selection import projection, rows, search
from gpuclust.algorithms.selection.cells import cell_widths
from gpuclust.backends.arrays import to_host
from tests.emulator import to_device
from tests.families import B3, gaussians
from tests.helpers import assert_close, blobs

ROUNDED = gaussians(np.random.default_rng(0), 40, np.add(B3, [3, 5]), 0.5).round()


@pytest.mark.parametrize(
    "levels, widths",
    [
        ([0, 1], [1]),
        ([0, 255], [255]),
        (np.float32([1, 2, 3, 4, 5]) / 3 + 7, [1 / 3]),
        ([0, 1, 2, 11, 12, 13, 40], [1]),
        ([1, 2, 3, 3.27, 4, 5], [1]),
        (np.log1p([0, 1, 2, 3, 4, 30]), np.log([2, 2, 3 / 2, 4 / 3, 5 / 4, 5 / 4])),
    ],
    ids=["flag", "black and white", "other units", "empty cells", "imputed", "log counts"],
)
def test_the_width_of_cells(levels, widths):
    assert_close(cell_widths(np.asarray(levels)), widths, 1e-5)


@pytest.mark.parametrize("levels", [[7], [50, 120, 200], [0, 128, 255], [0.3, 1.7, 2.1, 5.5, 9.2]])
def test_values_on_no_grid_have_no_cells(levels):
    assert cell_widths(np.array(levels)) is None


@pytest.mark.filterwarnings("ignore:From k=")
@pytest.mark.parametrize(
    "points, k",
    [
        ([[50], [120], [200]], 3),
        ([[0, 0], [5, 5]], 2),
        ([[0, 0], [5, 5], [10, 0]], 3),
        (B3, 3),
        ([[0], [1], [2], [9], [10], [11]], 2),
        ([[0, 0], [0, 1], [1, 0], [1, 1], [8, 8], [8, 9], [9, 8], [9, 9]], 2),
    ],
)
def test_repeated_rows_with_empty_cells_between_them_are_clusters(points, k):
    found = BestK(random_state=0).fit(np.repeat(points, 40, axis=0))
    assert (found.best_k_, found.has_structure_) == (k, True)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_rounded_columns_are_found_on_every_back_end(backend, metric):
    X = np.c_[ROUNDED, np.random.default_rng(0).normal(0, 0.1, len(ROUNDED))]
    given = to_device(X) if backend == "cuda" else X
    found = BestK(KMeans(metric=metric), k_range=[2, 3, 4, 9], random_state=0).fit(given)
    assert (found.best_k_, found.has_structure_, found.rounded_columns_.tolist()) == (3, True, [0, 1])
    # Only the indices see spread values. The clusters and their objective are those of the rows as given.
    plain = KMeans(3, metric=metric, random_state=0).fit(X)
    assert np.array_equal(to_host(found.labels_), plain.labels_)
    assert_close(found.scores_["objective"][1], plain.inertia_, 1e-2 if metric == "cosine" else 1e-9)


@pytest.mark.parametrize("estimator", [KMeans(), FuzzyCMeans(), cluster.AgglomerativeClustering()])
@pytest.mark.parametrize("index", ["vote", "davies_bouldin", "silhouette", "gap"])
def test_a_sweep_of_many_rounded_rows_scores_a_sample(monkeypatch, estimator, index):
    monkeypatch.setattr(rows, "SEARCH_ROWS_A_CLUSTER", 1)
    monkeypatch.setattr(rows, "SEARCH_ROWS", 100)
    monkeypatch.setattr(rows, "PAIR_ROWS", 90)
    found = BestK(estimator, k_range=[2, 3, 4, 8], index=index, random_state=0).fit(ROUNDED)
    assert (found.best_k_, found.n_samples_searched_, len(found.labels_)) == (3, 100, 120)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation"])
def test_wide_rows_are_searched_on_their_principal_axes(backend, monkeypatch, metric):
    monkeypatch.setattr(projection, "WIDE_VALUES", 1000)
    monkeypatch.setattr(projection, "AXES", 8)
    monkeypatch.setattr(search, "ALWAYS_TRIED", 6)
    X, y = blobs(60, 40, 3, spread=3, dtype=np.float32)
    found = BestK(KMeans(metric=metric), random_state=0).fit(X)
    assert (found.best_k_, found.has_structure_, found.n_features_searched_) == (3, True, 8)
    assert "8 leading principal axes" in str(found) and found.variance_shares_.shape == (40,)
    assert adjusted_rand_score(y, found.labels_) == 1 and np.array_equal(found.predict(X), found.labels_)


@pytest.mark.parametrize(
    "options",
    [{"max_samples": None}, {"indices": ["rmsstd"]}, {"k_range": [2, 3, 4]}, {"estimator": KMeans(n_init=2)}],
)
def test_whoever_asks_for_more_gets_all_features(monkeypatch, options):
    monkeypatch.setattr(projection, "WIDE_VALUES", 1000)
    X = blobs(60, 200, 3)[0]
    found = BestK(random_state=0, **options).fit(X)
    assert found.n_features_searched_ == 200
    assert_close(found.scores_["silhouette"][1], silhouette_score(X, found.labels_))


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_units_change_nothing_in_wide_or_rounded_rows(unit):
    X, y = blobs(60, 300, 3)
    found = BestK(random_state=0).fit((X.round() * unit).astype(np.float32))
    assert (found.n_features_searched_, len(found.rounded_columns_)) == (15, 300)
    assert adjusted_rand_score(y, found.labels_) == 1 and found.has_structure_


def test_neighbor_agreement_follows_its_definition(backend):
    X = gaussians(np.random.default_rng(0), [60, 40, 8, 1], [[0, 0], [3, 0], [0, 9], [90, 90]])
    found = BestK(k_range=[4], random_state=0).fit(X)
    near, labels = NearestNeighbors(n_neighbors=30).fit(X).kneighbors()[1], found.labels_
    shares = [
        (labels[near[labels == j, : size - 1]] == j).mean() if size > 1 else 0
        for j, size in enumerate(np.bincount(labels))
    ]
    assert 0 in shares and 0 < np.median(shares) < 1
    assert_close(found.scores_["neighbor_agreement"], [np.mean(shares) - 1 / 4])


def test_a_long_sweep_is_as_good_as_fresh_fits():
    X = blobs(1000, 4, 40, spread=0.2)[0]
    found = BestK(k_range=range(2, 81), random_state=0).fit(X)
    fresh = [cluster.KMeans(k, n_init=3, random_state=0).fit(X).inertia_ for k in (20, 40, 60, 80)]
    assert found.best_k_ == 40 and found.scores_["k"].tolist() == list(range(2, 81))
    assert (found.scores_["objective"][18::20] < 1.02 * np.array(fresh)).all()


def test_the_gap_follows_its_definition(backend, size):
    rng = np.random.default_rng(0)
    X = gaussians(rng, size(30, 100), B3) @ [[0.6, 0.8], [-0.8, 0.6]]
    found = BestK(k_range=range(1, 5), index="gap", random_state=0).fit(X)
    box = (X - X.mean(axis=0)) @ np.linalg.svd(X - X.mean(axis=0), full_matrices=False)[2].T
    references = rng.uniform(box.min(axis=0), box.max(axis=0), (20, *X.shape))

    def log_errors(rows):
        return [np.log(cluster.KMeans(k, n_init=3, random_state=0).fit(rows).inertia_) for k in range(1, 5)]

    noise = np.array([log_errors(rows) for rows in references])
    assert_close(found.scores_["gap"], noise.mean(axis=0) - log_errors(X), 0, 1.5 * noise.std(axis=0).max())
    assert_close(found.scores_["gap_error"], noise.std(axis=0), 0.8)
    assert found.best_k_ == 3 and set(found.scores_) == {"k", "objective", "gap", "gap_error"}


def test_the_gap_picks_the_least_k_within_an_error_of_the_best_unless_one_cluster_is_as_good():
    scores = {"k": np.arange(1, 6), "gap": np.array([0.2, 0.1, 0.95, 1.0, 0.9]), "gap_error": np.full(5, 0.1)}
    assert search.pick(scores, "gap") == 3
    assert search.pick(scores | {"gap_error": np.full(5, 0.3)}, "gap") == 1
    assert search.pick(scores | {"gap_error": np.full(5, 0.3), "k": np.arange(2, 7)}, "gap") == 4


def test_one_cluster_is_a_whole_answer_of_the_gap():
    X = datasets.make_uniform(150, random_state=0)[0]
    found = BestK(index="gap", indices=["silhouette"], random_state=0).fit(X)
    assert (found.best_k_, found.has_structure_, found.scores_["k"][0]) == (1, False, 1)
    assert not found.labels_.any() and not found.predict(X).any()
    assert "k = 1 for KMeans, chosen by the gap statistic" in str(found)
    assert {ax.lines[1].get_label() for ax in plot.best_k(found).axes} == {"gap", "silhouette", "objective"}
