"""The plots: what they draw is read back from the artists and compared with the models."""

import io
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist, pdist
from sklearn import cluster, datasets
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import silhouette_samples, silhouette_score
from sklearn.metrics.cluster import contingency_matrix
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuclust
from gpuclust import BestK, FuzzyCMeans, KMeans, plot
from gpuclust.plot._groups import fair_sample
from gpuclust.plot._style import GREY, PALETTE
from tests.emulator import to_device, to_host
from tests.helpers import assert_close, blobs

pytestmark = pytest.mark.filterwarnings("error")

OF_A_FUZZY_MODEL = (plot.clusters, plot.memberships, plot.center_paths, plot.profiles, plot.silhouette)
OF_FLAME = (plot.clusters, plot.memberships, plot.flame_structure, plot.profiles, plot.silhouette)
# Full dichromacy in linear RGB, from Machado, Oliveira and Fernandes (2009).
VISIONS = {
    "normal": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


@pytest.fixture(scope="module")
def iris():
    data = datasets.load_iris(as_frame=True)
    return data.data, data.target_names[data.target]


@pytest.fixture(scope="module")
def flame():
    X, _ = gpuclust.datasets.make_noisy(600, n_clusters=3, noise=0.05, random_state=0)
    model = gpuclust.FLAME(3, outlier_threshold=-1).fit(X)
    assert len(model.outlier_indices_)
    return X, model


def points(artist):
    return np.asarray(artist.get_offsets())


def labelled(ax, label):
    (artist,) = (child for child in ax.get_children() if child.get_label() == label)
    return artist


def legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def ticks(axis):
    return [tick.get_text() for tick in axis.get_ticklabels()]


def in_order(rows):
    return rows[np.lexsort(np.round(rows, 6).T)]


def assert_drawn(ax, X, labels):
    """Every row is drawn once, in its label's colour."""
    colors = np.where((labels < 0)[:, None], GREY, PALETTE[labels])
    drawn = np.c_[points(ax.collections[0]), ax.collections[0].get_facecolor()[:, :3]]
    assert_close(in_order(drawn), in_order(np.c_[X, colors]), atol=1e-9)


def render(drawn):
    drawn.figure.savefig(io.BytesIO(), format="raw", dpi=20)


def test_importing_loads_no_matplotlib():
    code = "import sys, gpuclust.plot; assert gpuclust.plot.clusters and 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_clusters_draws_rows_and_centres_on_a_bare_figure():
    X, _ = blobs(300, 2, 4)
    model, ax = KMeans(4, random_state=0).fit(X), Figure().subplots()
    assert plot.clusters(X, model, ax=ax) is ax
    assert_drawn(ax, X, model.labels_)
    assert_close(points(labelled(ax, "centres")), model.cluster_centers_)
    assert not plt.get_fignums()


def test_misassigned_rows_of_iris(iris):
    X, y = iris
    model = KMeans(3, random_state=0).fit(X)
    ax = plot.clusters(X, model, y, features=["sepal length (cm)", 2])
    wrong = np.array(["setosa", "versicolor", "virginica"])[model.labels_] != y
    assert_close(points(labelled(ax, "misassigned")), X.to_numpy()[wrong][:, [0, 2]])
    assert {"16 misassigned", "0: setosa (50)"} < set(legend_texts(ax))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("sepal length (cm)", "petal length (cm)")


@pytest.mark.parametrize(("k", "n_classes"), [(1, 3), (3, 3), (7, 2), (4, 9)])
def test_the_matching_is_optimal(k, n_classes):
    rng = np.random.default_rng(k)
    labels, y = rng.integers(k, size=40), rng.integers(n_classes, size=40)
    table = contingency_matrix(labels, y)
    agreeing = table[linear_sum_assignment(table, maximize=True)].sum()
    assert (
        len(points(labelled(plot.clusters(rng.random((40, 2)), labels, y), "misassigned"))) == 40 - agreeing
    )


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_many_features_are_projected_and_the_axes_say_so(unit):
    X, y = blobs(200, 6, 3)
    ax, reference = plot.clusters(X * unit, y), PCA(2).fit(X)
    assert_close(in_order(points(ax.collections[0]) / unit), in_order(reference.transform(X)), atol=1e-8)
    assert "projection of 6 features" in ax.get_xlabel()
    assert f"PC 2 ({reference.explained_variance_ratio_[1]:.0%}" in ax.get_ylabel()


@pytest.mark.parametrize("d", [1, 2, 40])
def test_every_plot_renders_at_every_width(d):
    X, _ = blobs(120, d, 2)
    fuzzy = FuzzyCMeans(2, keep_memberships=False, random_state=0).fit(X)
    for model, draws in ((fuzzy, OF_A_FUZZY_MODEL), (gpuclust.FLAME(2).fit(X), OF_FLAME[1:4])):
        for draw in draws:
            drawn = draw(X, model)
            render(drawn)
            assert isinstance(drawn, Figure) == (draw in (plot.memberships, plot.profiles))
            assert drawn.figure.axes[0].has_data()


@pytest.mark.parametrize("X", [np.ones((1, 3)), np.ones((5, 3)), np.ones((5, 1))])
def test_equal_rows_and_one_cluster(X):
    model = FuzzyCMeans(1).fit(X)
    assert len(points(plot.clusters(X, model).collections[0])) == len(X)
    for draw in OF_A_FUZZY_MODEL[:-1]:
        render(draw(X, model))


def as_memmap(X, path):
    np.save(path / "rows.npy", X)
    return np.load(path / "rows.npy", mmap_mode="r")


HOLDERS = {
    "list": lambda X, _: X.tolist(),
    "float16": lambda X, _: X.astype(np.float16),
    "uint8": lambda X, _: X.astype(np.uint8),
    "big-endian": lambda X, _: np.asfortranarray(X.astype(">f4")),
    "memmap": as_memmap,
}


def assert_draws_rows_held_by(hold):
    X = np.round(5 * blobs(200, 2, 3)[0] + 100)
    held = hold(X)
    model = FuzzyCMeans(3, random_state=0).fit(held)
    assert_drawn(plot.clusters(held, model, model.labels_), X, np.asarray(model.labels_))
    assert len(plot.memberships(held, model).axes[0].collections[0].get_array()) == 200
    assert f"{silhouette_score(X, np.asarray(model.labels_)):.3f}" in plot.silhouette(held, model).get_title()


@pytest.mark.parametrize("holder", HOLDERS)
def test_rows_as_users_hold_them(holder, tmp_path):
    assert_draws_rows_held_by(lambda X: HOLDERS[holder](X, tmp_path))


def test_rows_on_a_device(cuda):
    X, y = blobs(90, 2, 2, dtype=np.float32)
    held = to_device(X)
    model = FuzzyCMeans(2, init=X[:2], m=2, max_iter=3, tol=0).fit(held)
    assert_drawn(plot.clusters(held, model, to_device(y)), X, to_host(model.labels_))
    assert_drawn(plot.clusters(held[:40], model), X[:40], to_host(model.labels_)[:40])
    for draw in OF_A_FUZZY_MODEL[1:]:
        assert draw(held, model).figure.axes[0].has_data()


def test_an_embedding_on_a_device(cuda):
    X = blobs(60, 3, 2, dtype=np.float32)[0]
    model = KMeans(2, init=X[:2], max_iter=2).fit(to_device(X))
    ax = plot.clusters(to_device(X), model, embedding=to_device(X[:, 1:].copy()))
    assert_drawn(ax, X[:, 1:], to_host(model.labels_))
    assert plot.agreement(model, model.labels_).get_title().startswith("100%")


@pytest.mark.parametrize("rows", [slice(None, None, -1), slice(5, 30)])
def test_other_rows_than_the_training_rows(rows, flame):
    X, _ = blobs(200, 2, 4)
    model = KMeans(4, random_state=0).fit(X)
    assert_drawn(plot.clusters(X[rows], model), X[rows], model.labels_[rows])
    X, model = flame
    assert_drawn(plot.clusters(X[rows], model), X[rows], model.predict(X[rows]))
    with pytest.raises(ValueError, match="rows that FLAME was fitted on"):
        plot.flame_structure(X[rows], model)


@pytest.mark.parametrize("limit", [{"size_max": 67}, {"size_min": 60}])
@pytest.mark.parametrize("weighted", [False, True])
def test_labels_within_size_limits_are_drawn_for_the_training_rows_alone(limit, weighted):
    X, _ = datasets.make_blobs([160, 30, 10], random_state=1)
    weights = np.random.default_rng(0).uniform(0.5, 2, 200) if weighted else None
    model = KMeans(3, random_state=0, **limit).fit(X, sample_weight=weights)
    assert (model.labels_ != model.predict(X)).any()
    assert_drawn(plot.clusters(X, model), X, model.labels_)
    assert_drawn(plot.clusters(X[::-1], model), X[::-1], model.predict(X[::-1]))


def test_a_cluster_keeps_its_colour_when_others_are_absent():
    X, _ = blobs(200, 2, 4)
    model = KMeans(4, random_state=0).fit(X)
    last = model.labels_ == 3
    assert_drawn(plot.clusters(X[last], model), X[last], model.labels_[last])


def test_the_models_metric_is_followed():
    X = blobs(150, 2, 3)[0] * np.geomspace(0.1, 10, 150)[:, None]
    model = KMeans(3, metric="cosine", random_state=0).fit(X)
    assert_drawn(plot.clusters(X, model), X / np.linalg.norm(X, axis=1, keepdims=True), model.labels_)
    mean = labelled(plot.silhouette(X, model), "mean").get_xdata()[0]
    assert_close(mean, silhouette_score(X, model.labels_, metric="cosine"))


def test_pipelines_searches_and_foreign_models(iris):
    X = iris[0].iloc[:, [0, 2]]
    scaled = StandardScaler().fit_transform(X)
    search = BestK(FuzzyCMeans(), k_range=range(2, 5), random_state=0)
    pipeline = make_pipeline(StandardScaler(), "passthrough", search).fit(X)
    ax = plot.clusters(X, pipeline)
    assert_drawn(ax, scaled, search.labels_)
    assert ax.get_xlabel() == "sepal length (cm) (after StandardScaler)"
    assert len(plot.memberships(X, pipeline).axes) == search.best_k_ + 1
    assert f"k = {search.best_k_}" in plot.best_k(pipeline).get_suptitle()
    for model in (
        cluster.KMeans(3, random_state=0),
        cluster.DBSCAN(0.25),
        GaussianMixture(3, random_state=0),
    ):
        labels = model.fit_predict(X)
        assert_drawn(plot.clusters(X, model), X.to_numpy(), labels)
        assert plot.profiles(X, model).axes[0].has_data()


@pytest.mark.parametrize(
    ("names", "listed"),
    [
        ([900, -1, 7], ["7", "900", "outliers"]),
        (["b", "_hidden", "a"], ["_hidden", "a", "b"]),
        ([1, "1", (2, 3)], ["1", "1", "(2, 3)"]),
        ([None, 0.5, True], ["None", "0.5", "True"]),
    ],
)
def test_any_hashable_labels(names, listed):
    X, labels = blobs(30, 2, 3)[0], names * 10
    assert legend_texts(plot.clusters(X, labels, labels)) == [
        *(f"{name} (10)" for name in listed),
        "0 misassigned",
    ]
    assert [tick.get_text() for tick in plot.silhouette(X, labels).get_yticklabels()] == listed


def test_rare_clusters_and_rare_mistakes_survive_sampling():
    X, labels = np.random.default_rng(0).random((300_000, 2)), np.zeros(300_000, int)
    labels[[5, 77_777, 299_999]] = 1
    y = labels.copy()
    y[123] = 1
    ax = plot.clusters(X, labels, y)
    assert len(points(ax.collections[0])) <= 50_000
    assert_close(in_order(points(ax.collections[0])[-3:]), in_order(X[labels == 1]))  # and on top
    assert_close(points(labelled(ax, "misassigned")), X[[123]])
    assert "of 300,000 rows drawn" in ax.texts[0].get_text()


@pytest.mark.parametrize("k", [1, 3, 400, 5000])
def test_a_sample_holds_every_group_once(k):
    codes = np.random.default_rng(k).geometric(1 / k, 20_000)
    sample = fair_sample(codes, 1000)
    assert (np.diff(sample) > 0).all()
    assert set(codes[sample]) == set(codes)
    assert 500 < len(sample) <= max(1000, 500 + len(set(codes)))


@pytest.mark.parametrize("vision", VISIONS)
def test_colours_stay_apart(vision):
    rgb = np.r_[[GREY], PALETTE[:50]]
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    to_xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
    xyz = (linear @ np.transpose(VISIONS[vision])).clip(0, 1) @ to_xyz.T / to_xyz.sum(axis=1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    lab = np.c_[116 * y, 500 * (x - y), 200 * (y - z)]
    assert pdist(lab[1:13]).min() > 15
    assert pdist(lab[1:]).min() > (15 if vision == "normal" else 7)
    assert cdist(lab[:1], lab[1:]).min() > 5


def test_the_first_colours_differ_as_small_dots():
    lightness = np.cbrt(PALETTE[:12] ** 2.2 @ [0.2126, 0.7152, 0.0722])
    assert np.count_nonzero(lightness < 0.35) <= 1  # dark ones all look black


def test_many_clusters_are_named_in_place_and_panels_are_bounded():
    X, y = blobs(600, 2, 60, spread=0.05)
    assert [text.get_text() for text in plot.clusters(X, y).texts] == list(map(str, range(60)))
    figure = plot.profiles(X, y)
    assert len(figure.axes) == 36
    assert "36 of 60 clusters" in figure.get_supxlabel()


def test_memberships_colour_each_panel(flame):
    X, model = flame
    fuzzy = FuzzyCMeans(3, random_state=0).fit(X)
    for fitted, expected in ((fuzzy, fuzzy.memberships_), (model, model.memberships_.toarray())):
        *panels, _ = plot.memberships(X, fitted).axes
        for panel, column in zip(panels, expected.T, strict=True):
            drawn = np.c_[points(panel.collections[0]), panel.collections[0].get_array()]
            assert_close(in_order(np.asarray(drawn)), in_order(np.c_[X, column]), atol=1e-6)
    assert plot.memberships(X, model, clusters=[2, -1]).axes[1].get_title().startswith("outliers")


def test_memberships_in_one_panel_fade_between_clusters():
    model, ax = FuzzyCMeans(2, random_state=0).fit([[0, 0], [0, 0], [2, 0], [2, 0]]), Figure().subplots()
    assert plot.memberships([[0, 0], [1, 0], [2, 0]], model, ax=ax) is ax
    colors = ax.collections[0].get_facecolor()[points(ax.collections[0])[:, 0].argsort(), :3]
    assert_close(colors, np.array([PALETTE[0], [0.92] * 3, PALETTE[1]]), atol=1e-6)


def test_center_paths_follow_the_history():
    X, _ = blobs(300, 2, 3, spread=3)
    model = KMeans(3, init=X[:3]).fit(X)
    ax = plot.center_paths(X, model)
    assert model.n_iter_ > 2
    assert_close(np.stack(ax.collections[1].get_segments(), axis=1), model.center_history_)
    assert_close(points(labelled(ax, "start")), X[:3])
    assert_close(points(labelled(ax, "end")), model.cluster_centers_)


def test_flame_structure(flame):
    X, model = flame
    ax = plot.flame_structure(X, model)
    assert_close(points(labelled(ax, "supporting objects")), X[model.support_indices_])
    assert_close(points(labelled(ax, "outliers")), X[model.outlier_indices_])
    assert_drawn(plot.clusters(X, model), X, model.labels_)


def test_flame_on_given_distances(flame):
    X, distances = flame[0], cdist(flame[0], flame[0])
    model = gpuclust.FLAME(3, metric="precomputed").fit(distances)
    assert_close(
        points(labelled(plot.flame_structure(X, model), "supporting objects")), X[model.support_indices_]
    )
    assert "600 distances" in plot.clusters(distances, model).get_xlabel()
    mean = labelled(plot.silhouette(distances, model, sample_size=300), "mean").get_xdata()[0]
    assert_close(mean, silhouette_score(X, model.labels_), atol=0.03)
    with pytest.raises(TypeError, match="no coordinates"):
        plot.clusters(csr_array(distances), model)


def test_silhouette_bars_are_the_sorted_silhouettes():
    X, y = blobs(90, 3, 3, spread=5)
    expected = silhouette_samples(X, y)
    for code, bar in enumerate(plot.silhouette(X, y).collections[0].get_paths()):
        assert_close(bar.vertices[1:61:2, 0], np.sort(expected[y == code])[::-1])


def test_small_silhouettes_fill_their_axis():
    X, y = np.random.default_rng(0).random((60, 500)), np.arange(60) % 2
    values, (low, high) = silhouette_samples(X, y), plot.silhouette(X, y).get_xlim()
    assert low < values.min() and values.max() < high < 0.1


def test_a_sampled_silhouette_is_weighted_by_the_full_sizes():
    X, y = datasets.make_blobs([2900, 100], centers=[[0, 0], [3, 0]], cluster_std=[1.5, 0.1], random_state=0)
    mean = labelled(plot.silhouette(X, y, sample_size=500), "mean").get_xdata()[0]
    assert_close(mean, silhouette_score(X, y), atol=0.04)


def test_best_k_draws_every_score_with_its_pick():
    X, _ = gpuclust.datasets.make_squares(300, random_state=0)
    search = BestK(k_range=range(1, 9), indices=["dunn", "rmsstd"], random_state=0).fit(X)
    figure = plot.best_k(search)
    render(figure)
    assert {ax.lines[1].get_label() for ax in figure.axes} == set(search.scores_) - {"k"}
    for ax in figure.axes:
        name = ax.lines[1].get_label()
        assert_close(ax.lines[1].get_ydata()[1:], search.scores_[name][1:])
        assert list(labelled(ax, "pick").get_xdata()) == [
            search.suggestions_.get(name, search.suggestions_["elbow"])
        ]
        assert labelled(ax, "chosen").get_xdata()[0] == 5
    assert plot.best_k(search, ax=Figure().subplots()).lines[1].get_label() == "vote"
    with pytest.raises(ValueError, match="index must be one of"):
        plot.best_k(search, index="cop")


def test_a_search_without_scores_says_so():
    with pytest.warns(ConvergenceWarning):
        search = BestK().fit(np.ones((9, 2)))
    with pytest.raises(ValueError, match="no scores"):
        plot.best_k(search)


def test_panels_share_one_scale_that_holds_every_line():
    X = blobs(60, 3, 3)[0] + 100
    panels = plot.profiles(X, KMeans(3, random_state=0).fit(X)).axes
    ((low, high),) = {panel.get_ylim() for panel in panels}
    assert 80 < low < X.min() and X.max() < high < 120


def test_errors_name_the_cause_and_open_no_figure(iris):
    X, y = iris
    hard, foreign = KMeans(3, random_state=0).fit(X), cluster.DBSCAN().fit(X)
    cases = [
        (TypeError, "memberships, but KMeans has none", plot.memberships, X, hard),
        (TypeError, "an array of labels has none", plot.memberships, X, y),
        (TypeError, "supporting objects, but KMeans", plot.flame_structure, X, hard),
        (TypeError, "center_history_, but DBSCAN", plot.center_paths, X, foreign),
        (TypeError, "got KMeans. Pass a fitted BestK", plot.best_k, hard),
        (TypeError, "not a clusterer", plot.clusters, X, StandardScaler().fit(X)),
        (TypeError, "not a clusterer", plot.clusters, X, LogisticRegression(max_iter=999).fit(X, y)),
        (TypeError, "rows first", plot.clusters, hard, X),
        (NotFittedError, "KMeans", plot.clusters, X, KMeans()),
        (NotFittedError, "BestK", plot.best_k, BestK()),
        (ValueError, "DBSCAN cannot label new rows", plot.clusters, X[:9], foreign),
        (ValueError, "X has 2 features, but KMeans was fitted on 4", plot.clusters, X.iloc[:, :2], hard),
        (ValueError, "same order", plot.clusters, X.iloc[:, ::-1], hard),
        (ValueError, "NaN, first at row 0", plot.clusters, X.shift(), hard),
        (ValueError, "y_true must have one entry", plot.clusters, X, hard, y[:9]),
        (ValueError, "y_true contains NaN", plot.clusters, X, hard, np.full(150, np.nan)),
        (ValueError, "Number of labels is 1", plot.silhouette, X, np.zeros(150)),
        (ValueError, "features names 'petal'", lambda: plot.clusters(X, hard, features=["petal", 0])),
        (ValueError, "one or two columns", lambda: plot.clusters(X, hard, features=[0, 1, 2])),
        (ValueError, "clusters names 3", lambda: plot.profiles(X, hard, clusters=[3])),
        (TypeError, "KMeans has none", lambda: plot.profiles(X, hard, min_membership=0.5)),
    ]
    for error, words, call, *arguments in cases:
        with pytest.raises(error, match=words):
            call(*arguments)
    assert not plt.get_fignums()
