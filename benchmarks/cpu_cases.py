"""The calls that the CPU benchmark times: ours, the peers', and the check of our answer."""

from collections.abc import Callable
from dataclasses import dataclass, field

import faiss
import fcmeans
import hdbscan
import numpy as np
import skfuzzy
import sklearn.cluster
import sklearn.metrics
import sklearn.neighbors
import sklearnex.cluster
import sklearnex.neighbors
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from gpuclust import FLAME, FuzzyCMeans, KMeans, metrics

LLOYD_STEPS = 20
FUZZY_STEPS = 20
WORSE = "higher "
"""Begins the remark on an answer that misses its target whatever its speed."""


@dataclass
class Case:
    """`check(ours, peers)` gets our result and the peers' by name. It raises, or returns a remark."""

    ours: Callable
    peers: dict[str, Callable]
    check: Callable
    target: float
    limits: dict[str, Callable] = field(default_factory=dict)
    """Work that no implementation can avoid: being within 20% of the slowest also meets the target."""


def close(actual, expected, rtol, atol=0.0):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def some(X):
    """Return a slice of at most 2,000 rows on which to check an answer in float64."""
    return slice(None, None, -(-len(X) // 2000))


def check_labels(X, centers, labels):
    distances = cdist(np.asarray(X)[some(X)], centers)
    close(distances[np.arange(len(distances)), labels[some(X)]], distances.min(axis=1), 1e-5)


def faiss_kmeans(X, start, steps):
    X = np.ascontiguousarray(X)
    model = faiss.Kmeans(
        X.shape[1], len(start), niter=steps, min_points_per_centroid=1, max_points_per_centroid=len(X)
    )
    model.train(X, init_centroids=start)
    return model.assign(X)


def faiss_search(X, queries, count):
    return faiss.knn(np.ascontiguousarray(queries), np.ascontiguousarray(X), count)


def if_float32(X, **peers):
    """Faiss has no float64."""
    return peers if np.asarray(X).dtype == np.float32 else {}


def hardware_limits(X, Y, writes):
    X = np.asarray(X)
    out = np.empty((min(len(X), max(256, (1 << 22) // len(Y))), len(Y)), X.dtype)

    def product():
        for start in range(0, len(X), len(out)):
            np.matmul(X[start : start + len(out)], Y.T, out=out[: len(X) - start])

    return {"gemm": product, **({"memory": lambda: np.ones((len(X), len(Y)), X.dtype)} if writes else {})}


def lloyd(X, labels, k):
    start = np.asarray(X)[:k].copy()
    options = {"init": start, "n_init": 1, "tol": 0, "max_iter": LLOYD_STEPS}
    steps = KMeans(k, **options).fit(X).n_iter_

    def check(model, peers):
        check_labels(X, model.cluster_centers_, model.labels_)
        close(model.inertia_, peers["scikit-learn"].inertia_, 1e-2)

    peers = {
        "scikit-learn": lambda: sklearn.cluster.KMeans(k, **options).fit(X),
        "scikit-learn Elkan": lambda: sklearn.cluster.KMeans(k, algorithm="elkan", **options).fit(X),
        "intelex": lambda: sklearnex.cluster.KMeans(k, **{**options, "max_iter": steps}).fit(X),
        **if_float32(X, Faiss=lambda: faiss_kmeans(X, start, steps)),
    }
    return Case(lambda: KMeans(k, **options).fit(X), peers, check, 4 if X.shape[1] <= 4 else 2)


def default_kmeans(X, labels, k):
    def check(model, peers):
        check_labels(X, model.cluster_centers_, model.labels_)
        excess = 100 * (model.score(X) / peers["scikit-learn"].score(X) - 1)
        return f"{WORSE if excess >= 0.005 else ''}SSE {excess:+.2f}%"

    peers = {"scikit-learn": lambda: sklearn.cluster.KMeans(k, n_init=10, random_state=0).fit(X)}
    return Case(lambda: KMeans(k, random_state=0).fit(X), peers, check, 5)


def plus_plus(X, labels, k):
    options = {"n_init": 1, "max_iter": 1, "random_state": 0}

    def check(model, peers):
        check_labels(X, model.cluster_centers_, model.labels_)
        return f"SSE {100 * (model.inertia_ / peers['scikit-learn'].inertia_ - 1):+.1f}%"

    peers = {
        "scikit-learn": lambda: sklearn.cluster.KMeans(k, **options).fit(X),
        "intelex": lambda: sklearnex.cluster.KMeans(k, **options).fit(X),
    }
    return Case(lambda: KMeans(k, refine=False, **options).fit(X), peers, check, 2)


def fitted_models(X, k):
    options = {"init": np.asarray(X)[:k].copy(), "n_init": 1, "max_iter": 1}
    return (kind(k, **options).fit(X) for kind in (KMeans, sklearn.cluster.KMeans, sklearnex.cluster.KMeans))


def predict(X, labels, k):
    model, plain, intel = fitted_models(X, k)
    centers = model.cluster_centers_
    peers = {
        "scikit-learn": lambda: plain.predict(X),
        "intelex": lambda: intel.predict(X),
        **if_float32(X, Faiss=lambda: faiss_search(centers, X, 1)),
    }
    return Case(
        lambda: model.predict(X),
        peers,
        lambda found, _: check_labels(X, centers, found),
        2,
        hardware_limits(X, centers, False),
    )


def score(X, labels, k):
    model, plain, intel = fitted_models(X, k)
    peers = {"scikit-learn": lambda: plain.score(X), "intelex": lambda: intel.score(X)}
    limits = hardware_limits(X, model.cluster_centers_, False)
    return Case(
        lambda: model.score(X),
        peers,
        lambda found, peers: close(found, peers["scikit-learn"], 1e-2),
        2,
        limits,
    )


def check_distances(X, Y):
    return lambda found, _: close(found[some(X)], cdist(np.asarray(X)[some(X)], Y), 1e-5)


def transform(X, labels, k):
    model, plain, _ = fitted_models(X, k)
    centers = model.cluster_centers_
    peers = {"scikit-learn": lambda: plain.transform(X), "SciPy": lambda: cdist(X, centers)}
    return Case(
        lambda: model.transform(X), peers, check_distances(X, centers), 2, hardware_limits(X, centers, True)
    )


def pairwise(X, labels, k):
    Y = np.asarray(X)[:k].copy()
    peers = {
        "scikit-learn": lambda: sklearn.metrics.pairwise_distances(X, Y),
        "SciPy": lambda: cdist(X, Y),
        **if_float32(X, Faiss=lambda: np.sqrt(faiss.pairwise_distances(np.ascontiguousarray(X), Y).clip(0))),
    }
    return Case(
        lambda: metrics.pairwise_distances(X, Y), peers, check_distances(X, Y), 2, hardware_limits(X, Y, True)
    )


def fuzzy(X, labels, k, m=2.0):
    rows, d = np.asarray(X), X.shape[1]
    start = rows[:k] + 0.01 * rows[k : 2 * k]
    # scikit-fuzzy starts from memberships, and its first step turns them into centres.
    shares = cdist(start, rows) ** (-2 / (m - 1))
    shares /= shares.sum(axis=0)
    peers = {"scikit-fuzzy": lambda: skfuzzy.cmeans(rows.T, k, m, 0, FUZZY_STEPS, init=shares)}
    package = fcmeans.FCM(n_clusters=k, m=m, max_iter=FUZZY_STEPS)
    package.error = 0  # which its constructor refuses, and without which it may stop early
    peers["fuzzy-c-means"] = lambda: package.fit(rows)

    def check(model, peers):
        close(model.cluster_centers_, peers["scikit-fuzzy"][0], 0, 1e-3 * rows.std())

    model = FuzzyCMeans(k, m=m, init=start, tol=0, max_iter=FUZZY_STEPS)
    return Case(lambda: model.fit(X), peers, check, 50 if m == 2 and d <= 4 else 10)


def fuzzy_other_m(X, labels, k):
    return fuzzy(X, labels, k, m=1.4)


def predict_proba(X, labels, k):
    model = FuzzyCMeans(k, m=2, init=np.asarray(X)[:k].copy(), max_iter=1).fit(X)
    peers = {"scikit-fuzzy": lambda: skfuzzy.cmeans_predict(np.asarray(X).T, model.cluster_centers_, 2, 0, 1)}
    return Case(
        lambda: model.predict_proba(X),
        peers,
        lambda u, peers: close(u, peers["scikit-fuzzy"][0].T, 1e-4, 1e-7),
        2,
    )


def index_case(name, target):
    def case(X, labels, k):
        peers = {"scikit-learn": lambda: getattr(sklearn.metrics, name)(X, labels)}

        def check(found, peers):
            close(found, peers["scikit-learn"], 5e-3, 1e-5)

        return Case(lambda: getattr(metrics, name)(X, labels), peers, check, target(X.shape[1]))

    return case


def dbcv(X, labels, k):
    vars(np).setdefault("float_", np.float64)  # kdbcv still uses this name
    import kDBCV as kdbcv

    # hdbscan fails on tiny clusters, and its powers underflow unless distances are near 1. DBCV has no unit.
    rows, labels = np.asarray(X, float), labels % max(2, len(X) // 50)
    rows = rows / np.sqrt(rows.var(axis=0).sum())
    peers = {
        "hdbscan": lambda: hdbscan.validity_index(rows, labels),
        "kdbcv": lambda: kdbcv.DBCV_score(rows, labels),
    }
    return Case(
        lambda: metrics.dbcv_score(X, labels),
        peers,
        lambda found, peers: close(found, peers["hdbscan"], 0, 0.01),
        2,
    )


def neighbors(X, labels, k):
    rows, few = np.asarray(X), X.shape[1] <= 10
    tree = {"SciPy k-d tree": lambda: KDTree(rows).query(rows, k + 1, workers=-1)}
    peers = {
        "scikit-learn": lambda: (
            sklearn.neighbors.NearestNeighbors(n_neighbors=k, n_jobs=-1).fit(X).kneighbors()
        ),
        "intelex": lambda: sklearnex.neighbors.NearestNeighbors(n_neighbors=k).fit(X).kneighbors(),
        **if_float32(X, Faiss=lambda: faiss_search(rows, rows, k + 1)),
    }

    def check(found, _):
        close(found[0][:50], np.sort(cdist(rows[:50], rows), axis=1)[:, 1 : k + 1], 1e-5)

    return Case(lambda: metrics.nearest_neighbors(X, k), tree if few else peers, check, 2)


def flame(X, labels, k):
    rows = np.asarray(X)
    peers = {"k-d tree query alone": lambda: KDTree(rows).query(rows, 11, workers=-1)}

    def check(model, _):
        close(model.memberships_.sum(axis=1), 1, 1e-4)
        return f"{model.n_clusters_} clusters"

    return Case(lambda: FLAME().fit(X), peers, check, 1 / 8)


CASES = {
    "lloyd": lloyd,
    "kmeans": default_kmeans,
    "k-means++": plus_plus,
    "predict": predict,
    "score": score,
    "transform": transform,
    "pairwise": pairwise,
    "fuzzy": fuzzy,
    "fuzzy-m": fuzzy_other_m,
    "predict_proba": predict_proba,
    "silhouette": index_case("silhouette_score", lambda d: 80 if d <= 4 else 6 if d < 64 else 2),
    "davies_bouldin": index_case("davies_bouldin_score", lambda d: 3),
    "calinski_harabasz": index_case("calinski_harabasz_score", lambda d: 3),
    "dbcv": dbcv,
    "neighbors": neighbors,
    "flame": flame,
}
