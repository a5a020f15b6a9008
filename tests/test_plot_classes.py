"""Names on clusters, and agreement with known classes."""

from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.text import Text
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, make_circles
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpuclust import BestK, KMeans, plot
from gpuclust.plot._style import PALETTE
from tests.helpers import assert_close, blobs
from tests.test_plot import in_order, labelled, legend_texts, points, render, ticks

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return X, y, KMeans(10, random_state=0).fit(X)


def boxes(ax):
    ax.figure.draw_without_rendering()
    return [text.get_bbox_patch().get_window_extent() for text in ax.texts]


@pytest.mark.parametrize("k", [3, 10, 77])
def test_each_name_is_on_its_cluster_and_clear_of_the_others(k):
    X, y = blobs(30 * k, 2, k, spread=4)
    ax = plot.clusters(X, y)
    assert [text.get_text() for text in ax.texts] == list(map(str, range(k)))
    assert y[cdist([text.xy for text in ax.texts], X).argmin(axis=1)].tolist() == list(range(k))
    assert not any(first.overlaps(second) for first, second in combinations(boxes(ax), 2))


def test_a_name_lies_on_a_ring_and_beside_a_speck():
    X, y = make_circles(400, factor=0.5, random_state=0)
    ax = plot.clusters(np.r_[X, np.zeros((3, 2))], np.r_[y, 2, 2, 2])
    assert_close(np.linalg.norm([text.xy for text in ax.texts], axis=1), np.array([1, 0.5, 0]), atol=1e-9)
    assert not boxes(ax)[2].contains(*ax.transData.transform((0, 0)))


def test_of_hundreds_of_clusters_the_largest_are_named():
    y = np.r_[np.arange(300), np.arange(200, 300)]
    note, *names = plot.clusters(np.random.default_rng(0).random((400, 2)), y).texts
    assert note.get_text() == "the 100 largest named"
    assert [int(text.get_text()) for text in names] == list(range(200, 300))


def test_many_misassigned_rows_are_pale_and_classes_do_not_read_as_clusters(digits):
    X, y, model = digits
    table = contingency_matrix(model.labels_, y)
    partners = linear_sum_assignment(table, maximize=True)[1]
    wrong = partners[model.labels_] != y
    ax = plot.clusters(X, model, y, embedding=X[:, [20, 43]])
    pale = labelled(ax, "misassigned")
    expected = np.c_[X[:, [20, 43]], 0.65 + 0.35 * PALETTE[model.labels_]][wrong]
    assert_close(in_order(np.c_[points(pale), pale.get_facecolor()[:, :3]]), in_order(expected), atol=1e-9)
    assert len(points(ax.collections[0])) == np.sum(~wrong)
    assert legend_texts(ax) == [
        *(
            f"{code}: class {partner} ({row.sum()}; {min(row[partner] / row.sum(), 0.99):.0%})"
            for code, (row, partner) in enumerate(zip(table, partners, strict=True))
        ),
        f"{wrong.sum()} misassigned (pale)",
    ]
    assert f"{1 - wrong.mean():.0%} of rows agree" in ax.get_title()


def test_the_table_has_the_counts_with_the_pairs_on_its_diagonal(digits):
    _, y, model = digits
    ax, table = plot.agreement(model, y), contingency_matrix(model.labels_, y)
    order = linear_sum_assignment(table.T, maximize=True)[1]
    assert ticks(ax.yaxis) == list(map(str, order))
    assert_close(ax.images[0].get_array().filled(0), 100 * table[order] / table[order].sum(axis=1)[:, None])
    written = {text.get_position()[::-1]: int(text.get_text()) for text in ax.texts}
    assert written == {cell: count for cell, count in np.ndenumerate(table[order]) if count}


@pytest.mark.parametrize("seed", range(6))
def test_the_scores_are_those_of_the_rows_with_a_class(seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(-1, 1 + seed, size=300)
    labels = np.where(rng.random(300) < 0.3, rng.integers(-1, 6 - seed, size=300), y)
    known = y >= 0
    clustered = known & (labels >= 0)
    table = contingency_matrix(labels[clustered], y[clustered])
    share = table[linear_sum_assignment(table, maximize=True)].sum() / known.sum()
    ax = plot.agreement(labels, y)
    assert ax.get_title() == (
        f"{share:.0%} of rows with a class agree; "
        f"adjusted Rand index {adjusted_rand_score(y[known], labels[known]):.2f}"
    )
    assert (ticks(ax.yaxis)[-1], ticks(ax.xaxis)[-1]) == ("outliers", "no class")


def test_a_table_of_thousands_of_clusters_stays_small():
    labels = np.arange(20_000) % 5000
    ax = plot.agreement(labels, (7 * labels + 3) % 5000)
    assert_close(ax.images[0].get_array().filled(0), 100 * np.eye(400))
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("5,000 clusters", "5,000 classes")


def test_names_in_the_table_stay_plain():
    ax = plot.agreement(["$^^$", "_a", "_a"], ["$\\bad{$", "b", "b"])
    render(ax)
    assert {
        (text.get_text(), text.get_parse_math()) for text in ax.findobj(Text) if "$" in text.get_text()
    } == {("$^^$", False), ("$\\bad{$", False)}


def test_rows_with_nothing_to_compare_are_no_outliers():
    X, y = blobs(60, 2, 2)
    X[0] = np.nan
    with pytest.warns(UserWarning, match="cannot be compared"):
        model = KMeans(2, nan_policy="omit", random_state=0).fit(X)
    assert "unlabelled (1)" in legend_texts(plot.clusters(X, model))
    assert ticks(plot.agreement(model, y).yaxis)[-1] == "unlabelled"
    assert len(plot.profiles(X, model).axes) == 2
    with pytest.raises(ValueError, match="in place of labels"):
        plot.profiles(X, model.labels_)


def test_the_table_takes_models_and_names_what_is_wrong():
    X, y = blobs(60, 2, 2, spread=0.1)
    search = make_pipeline(StandardScaler(), BestK(k_range=range(2, 5), random_state=0)).fit(X)
    cases = [
        (NotFittedError, "KMeans", KMeans(), y),
        (TypeError, "GaussianMixture has no labels_", GaussianMixture(2).fit(X), y),
        (ValueError, "each of the 60 labels; got 59. For other rows", search, y[1:]),
        (ValueError, "no class is known", search, np.full(60, -1)),
    ]
    for error, words, *arguments in cases:
        with pytest.raises(error, match=words):
            plot.agreement(*arguments)
    assert not plt.get_fignums()
    assert plot.agreement(search, y).get_title() == "100% of rows agree; adjusted Rand index 1.00"
    assert plot.agreement(np.full(60, -1), y).get_title().startswith("0% of rows")
