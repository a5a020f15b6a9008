"""Every feature on CUDA against NumPy, on the real data that scikit-learn ships.

A new function of rows and labels in `metrics`, a new name in `INDICES`, and a new method or fitted attribute
of an estimator are picked up by themselves. Anything else is one line in `FEATURES`.
"""

import inspect
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import csr_array, issparse
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn import datasets
from sklearn.base import clone
from sklearn.preprocessing import scale

import gpuclust
from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, metrics
from gpuclust.backends.arrays import to_host
from tests.emulator import to_device
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:The best k")

# Loader, columns and dtype. Between them they take the kernels for narrow and for wide rows, in both types.
SETS = {
    "wine": (datasets.load_wine, 13, "float32"),
    "digits": (datasets.load_digits, 64, "float32"),
    "iris": (datasets.load_iris, 4, "float64"),
    "cancer": (datasets.load_breast_cancer, 30, "float64"),
    "cancer, 3 columns": (datasets.load_breast_cancer, 3, "float32"),
}
TOLERANCES = {"float32": 1e-3, "float64": 1e-5}
METRICS = ("euclidean", "sqeuclidean", "manhattan", "cosine", "correlation")
ROW_METRICS = ("cosine", "correlation")
METHODS = ("predict", "predict_proba", "transform", "score")
# How a fit went, which one rounding can change.
COURSE = ("backend_", "n_iter_", "center_history_", "objective_history_")


@cache
def load(name, most_rows):
    loader, n_columns, dtype = SETS[name]
    X, labels = loader(return_X_y=True)
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(X))[:most_rows]
    X, labels = scale(X[rows, :n_columns]), labels[rows]
    # The values are rounded, and back ends may choose differently among equal distances.
    X = (X + 0.01 * rng.standard_normal(X.shape)).astype(dtype)
    centers = np.array([X[labels == label].mean(axis=0) for label in np.unique(labels)])
    memberships = softmax(-cdist(X, centers), axis=1).astype(dtype)
    weights = rng.uniform(0, 2, len(X))
    return {"X": X, "labels": labels, "memberships": memberships, "centers": centers, "weights": weights}


def outputs(model, X):
    """Return a fitted model's attributes, and what its methods make of some rows."""
    found = {name: value for name, value in vars(model).items() if name[0] != "_" and name.endswith("_")}
    found |= {name: getattr(model, name)(X[::3]) for name in METHODS if hasattr(model, name)}
    if hasattr(model, "members"):
        found["members"] = np.array([len(rows) for rows in model.members()], float)
    return {name: value for name, value in found.items() if name not in COURSE}


def fit(estimator, weighted=False):
    def feature(data):
        model = clone(estimator)
        model.set_params(**{"random_state": 0} if "random_state" in model.get_params() else {})
        model.fit(data.X, **{"sample_weight": data.weights} if weighted else {})
        assert model.backend_ == data.backend
        return outputs(model, data.X)

    return feature


def call(function, **options):
    """Give a function the data that its parameters without a default are named after."""
    parameters = inspect.signature(function).parameters.values()
    needed = [it.name for it in parameters if it.default is it.empty and it.name not in options]
    return lambda data: function(*(getattr(data, name) for name in needed), **options)


def changed(change, feature):
    """Give a feature other rows, which are made on the host."""
    return lambda data: feature(SimpleNamespace(**vars(data) | {"X": change(to_host(data.X))}))


def with_gaps(X):
    return np.where(np.arange(X.size).reshape(X.shape) % 11, X, np.nan)


def as_sparse(X):
    return csr_array(np.where(np.isnan(with_gaps(X)), 0, X))


def limited(weighted=False):
    return lambda data: fit(kmeans(size_min=len(data.X) // 3, tol=0, n_init=1), weighted)(data)


def flame(n_clusters="auto", **options):
    return FLAME(n_clusters, tol=1e-7, **options)  # so that two solvers' answers can be told from wrong ones


def search(estimator=None, **options):
    return BestK(estimator, k_range=[2, 3, 4], **options)


# A larger m than those below merges centres on the digits, whose labels are then all ties.
kmeans, cmeans = partial(KMeans, 3), partial(FuzzyCMeans, 3, tol=1e-6)
FEATURES = {
    "KMeans": fit(kmeans()),
    "FuzzyCMeans": fit(cmeans()),
    "FLAME": fit(flame()),
    "BestK": fit(search()),
    **{name: call(getattr(metrics, name)) for name in metrics.__all__ if name != "INDICES"},
    "nearest_neighbors": call(metrics.nearest_neighbors, n_neighbors=10),
    "nearest_neighbors, many": call(metrics.nearest_neighbors, n_neighbors=70),
    "nearest_neighbors, queries": lambda data: metrics.nearest_neighbors(data.X[40:], 5, data.X[:40]),
    **{
        f"nearest_neighbors, {m}": call(metrics.nearest_neighbors, n_neighbors=5, metric=m)
        for m in METRICS[1:]
    },
    **{f"pairwise_distances, {m}": call(metrics.pairwise_distances, metric=m) for m in METRICS[1:]},
    **{f"silhouette_samples, {m}": call(metrics.silhouette_samples, metric=m) for m in METRICS[1:]},
    "silhouette_score, sampled": call(metrics.silhouette_score, sample_size=50, random_state=0),
    "davies_bouldin_score, rms": call(metrics.davies_bouldin_score, scatter="rms"),
    "sse, plain distances": call(metrics.sse, squared=False),
    **{f"KMeans, {m}": fit(kmeans(metric=m)) for m in ROW_METRICS},
    **{f"KMeans, {init}": fit(kmeans(init=init, refine=False)) for init in ("random", "ward")},
    "KMeans, gapped": changed(with_gaps, fit(kmeans(nan_policy="omit", metric="correlation"))),
    "FuzzyCMeans, gapped": changed(with_gaps, fit(cmeans(nan_policy="omit", m=1.3))),
    "KMeans, sparse": changed(as_sparse, fit(kmeans(metric="cosine"), weighted=True)),
    "FuzzyCMeans, sparse": changed(as_sparse, fit(cmeans(m=1.3))),
    "FLAME, sparse": changed(as_sparse, fit(flame())),
    "partial_fit": lambda data: outputs(
        kmeans(random_state=0).partial_fit(data.X[:60]).partial_fit(data.X[60:]), data.X
    ),
    "KMeans, variance": fit(kmeans(objective="variance", n_init=3, refine=False)),
    "KMeans, weighted": fit(kmeans(), weighted=True),
    "KMeans, weighted draws": fit(kmeans(init="random", refine=False), weighted=True),
    "KMeans, many clusters": fit(KMeans(100, init="random", n_init=1, refine=False)),
    "KMeans, sampled": fit(kmeans(max_samples=80)),
    "KMeans, size limits": limited(),
    "KMeans, size limits, weighted": limited(weighted=True),
    **{f"FuzzyCMeans, {m}": fit(cmeans(metric=m, m=1.3)) for m in ROW_METRICS},
    "FuzzyCMeans, weighted": fit(cmeans(m=1.2, init="k-means++"), weighted=True),
    **{f"FLAME, {m}": fit(flame(3, metric=m)) for m in (*ROW_METRICS, "manhattan")},
    "nearest_neighbors, approximate": call(metrics.nearest_neighbors, n_neighbors=5, search="approximate"),
    "FLAME, unmerged": fit(flame(None, weights="distance")),
    "FLAME, cut": lambda data: flame().fit(data.X).cut(2),
    **{
        name: lambda data, model=model: {
            number: outputs(fitted, data.X)
            for number, fitted in enumerate(gpuclust.fit_many(model, [data.X[:70], data.X[30:]]))
        }
        for name, model in [
            ("fit_many", kmeans(random_state=0)),
            ("fit_many, plain", kmeans(refine=False, random_state=0)),
            ("fit_many, fuzzy", cmeans(m=1.3, random_state=0)),
        ]
    },
    "BestK, blocks": lambda data: BestK(random_state=0).fit(data.X[:60]).scores_,
    "BestK, gap": fit(BestK(k_range=[1, 2, 3, 4], index="gap")),
    "BestK, every index": fit(search(cmeans(m=1.3), indices=list(metrics.INDICES))),
}


def assert_agrees(found, expected, tolerance, where):
    if hasattr(expected, "get_params"):  # a search's best estimator
        found, expected = found.cluster_centers_, expected.cluster_centers_
    if isinstance(expected, tuple):
        found, expected = dict(enumerate(found)), dict(enumerate(expected))
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_agrees(found[key], expected[key], tolerance, f"{where}: {key}")
        return
    found, expected = (it.toarray() if issparse(it) else to_host(it) for it in (found, expected))
    assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind), where
    if expected.dtype.kind == "f":
        try:
            assert_close(found, expected, tolerance, tolerance * np.abs(expected).max(initial=0) / 10)
        except AssertionError as error:
            raise AssertionError(f"{where}{error}") from None
    else:  # labels and positions, of which near-ties may change a few
        assert np.count_nonzero(found != expected) <= expected.size // 200, where


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "wine" else pytest.mark.large) for name in SETS]
)
def test_cuda_agrees_with_the_cpu(cuda, name, feature):
    arrays = load(name, 120 if cuda else None)

    def answer(backend, place):
        placed = {key: place(array) for key, array in arrays.items()}
        with gpuclust.use_backend(backend):
            return FEATURES[feature](SimpleNamespace(**placed, backend=backend))

    expected = answer("numpy", np.asarray)
    assert_agrees(answer("cuda", to_device), expected, TOLERANCES[SETS[name][2]], "device input")
    if not cuda:  # the other tests give the emulator host input
        assert_agrees(answer("cuda", np.asarray), expected, TOLERANCES[SETS[name][2]], "host input")


def test_no_public_name_is_left_out():
    without_kernels = {"available_backends", "datasets", "metrics", "plot", "show_config", "use_backend"}
    assert set(gpuclust.__all__) - without_kernels <= set(FEATURES)
