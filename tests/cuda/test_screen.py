"""The tensor-core screen gives the direct kernels' bits, on data that is hard for float16."""

from functools import cache
from unittest import mock

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, load_sample_image
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize
from sklearn.utils import all_estimators

from gpuclust import KMeans, metrics
from gpuclust.backends.cuda import runtime, screen, screen_probe, screened_labels, screened_neighbors
from gpuclust.backends.cuda.direct_labels import label_directly
from gpuclust.backends.cuda.screen import Frame, Halves
from gpuclust.backends.cuda.screened_labels import ScreenedLabels, label_by_screen
from gpuclust.backends.cuda.source import Block
from gpuclust.backends.steps.runs import Status, Stopping, start_lloyd
from gpuclust.inputs.opening import open_data
from tests.emulator import emulation, to_device, to_host
from tests.helpers import blobs

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@cache
def embedded_sentences():
    """Return a latent semantic analysis of the sentences in scikit-learn's docstrings."""
    text = " ".join(" ".join(estimator.__doc__.split()) for _, estimator in all_estimators())
    sentences = sorted({sentence for sentence in text.split(". ") if len(sentence) > 60})
    counts = TfidfVectorizer(stop_words="english").fit_transform(sentences)
    return normalize(TruncatedSVD(100, random_state=0).fit_transform(counts))


def digits(n, d, rng):
    return load_digits().data[rng.permutation(1797)[:n], :d]


def patches(n, d, rng):
    photograph = load_sample_image("china.jpg")
    return extract_patches_2d(photograph, (12, 12), max_patches=n, random_state=0).reshape(n, -1)[:, :d] / 255


def near_ties(n, d, rng):
    """Threes of rows that float16 cannot tell apart."""
    return rng.standard_normal((n, d))[np.arange(n) // 3] + 3e-4 * rng.standard_normal((n, d))


def long_sums(n, d, rng):
    """Integers that float16 holds, in two far groups: all the error is the tensor cores' own."""
    return rng.integers(0, 3, (n, d)) + 500.0 * rng.choice([-1, 1], (n, 1))


def far_rows(n, d, rng):
    """Some are clamped, and some round to 0."""
    return rng.standard_normal((n, d)) * rng.choice([1, 1e-7, 80, 1e7], (n, 1), p=[0.91, 0.03, 0.03, 0.03])


FAMILIES = {
    "text embeddings": lambda n, d, rng: rng.permutation(embedded_sentences())[:n, :d],
    "digits": digits,
    "patches": patches,
    "near-ties": near_ties,
    "long sums": long_sums,
    "far rows": far_rows,
    "exact ties": lambda n, d, rng: rng.integers(0, 2, (n, d)),
    "duplicates": lambda n, d, rng: rng.standard_normal((n, d))[
        np.minimum(rng.integers(n, size=n) // 4, n // 8)
    ],
    "all equal": lambda n, d, rng: np.ones((n, d)),
    "large offset": lambda n, d, rng: 1e5 + rng.standard_normal((n, d)),
    "giant column": lambda n, d, rng: (
        rng.standard_normal((n, d)) + np.eye(d)[3] * rng.integers(3, size=(n, 1)) * 1e6
    ),
    "tiny": lambda n, d, rng: rng.standard_normal((n, d)) * 1e-19,
}
# Rows, features, centres or neighbours, and dtype. None fits the tiles.
LABEL_SHAPES = [(330, 61, 140, "float32"), (150, 17, 67, "float64")]
NEIGHBOR_SHAPES = [(410, 35, 5, "float32"), (270, 20, 17, "float64")]


@pytest.fixture
def screened(cuda, monkeypatch):
    """Return a function that makes a call with the screen and without, even on small data."""
    monkeypatch.setattr(screened_neighbors, "LEAST_QUERIES", 0)
    monkeypatch.setattr(screen, "LEAST_WORK", 0)

    if int(runtime.cupy().cuda.Device().compute_capability) < 80:
        pytest.skip("needs tensor cores of sm_80 or later")

    def both(call):
        rounded, refill = [], Halves.refill
        assert screen_probe.screen_pays(1, 1, 32)
        with monkeypatch.context() as patch:
            patch.setattr(Halves, "refill", lambda *args: rounded.append(refill(*args)))
            found = call()
        assert rounded
        with monkeypatch.context() as patch:
            patch.setattr(screen_probe, "_admitted", lambda *_: False)
            return found, call()

    return both


def assert_identical(found, expected):
    assert [np.array_equal(*pair) for pair in zip(found, expected, strict=True)] == [True] * len(expected)


def directly(rows, *rest):
    label_directly(Block(0, rows, None), *rest)


def labels_and_costs(label, X, centers):
    labels, costs = runtime.empty(len(X), np.int32), runtime.empty(len(X), X.dtype)
    label(to_device(X), to_device(centers[None]), labels, costs)
    return to_host(labels), to_host(costs)


@pytest.mark.parametrize(("n", "d", "k", "dtype"), LABEL_SHAPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_labels(screened, family, n, d, k, dtype):
    rng = np.random.default_rng(n)
    X = np.ascontiguousarray(FAMILIES[family](n + k, d, rng), dtype)
    centers, X = X[:k], X[k // 2 :]
    assert_identical(*(labels_and_costs(label, X, centers) for label in (label_by_screen, directly)))


@pytest.mark.parametrize(("n", "d", "count", "dtype"), NEIGHBOR_SHAPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_neighbors(screened, family, n, d, count, dtype):
    X = FAMILIES[family](n, d, np.random.default_rng(n)).astype(dtype)
    queries = X[::3] if dtype == "float64" else None
    assert_identical(*screened(lambda: metrics.nearest_neighbors(X, count, queries, backend="cuda")))


@pytest.mark.parametrize("metric", ["cosine", "correlation", "sqeuclidean"])
def test_neighbors_under_other_metrics(screened, metric):
    X = digits(300, 64, np.random.default_rng(0)).astype("float32")
    assert_identical(*screened(lambda: metrics.nearest_neighbors(X, 4, metric=metric, backend="cuda")))


def test_neighbors_of_sorted_rows_in_several_chunks_need_no_direct_search(screened, monkeypatch):
    X = blobs(1300, 18, 3, dtype="float32")[0]
    X = X[X[:, 0].argsort()]
    monkeypatch.setattr(screened_neighbors, "_LIST_BYTES", 1 << 19)
    monkeypatch.setattr(screened_neighbors, "PLACE_NEIGHBORS", None)
    assert_identical(*screened(lambda: metrics.nearest_neighbors(X, 10, backend="cuda")))


@pytest.mark.parametrize(
    ("family", "metric", "dtype", "weighted"),
    [
        ("digits", "euclidean", "float32", False),
        ("patches", "cosine", "float32", True),
        ("near-ties", "euclidean", "float64", False),
        ("far rows", "euclidean", "float32", True),
        ("giant column", "euclidean", "float32", False),
    ],
)
def test_fits(screened, monkeypatch, family, metric, dtype, weighted):
    monkeypatch.setattr(screened_labels, "CHUNK_ROWS", 300)
    rng = np.random.default_rng(0)
    X = FAMILIES[family](560, 50, rng).astype(dtype)
    start, weights = X[:70].copy(), rng.integers(0, 3, len(X)) if weighted else None
    start[1] = start[0]  # a cluster empties, and its centre jumps

    def fit():
        model = KMeans(70, init=start, metric=metric, max_iter=7, tol=0, backend="cuda")
        model.fit(X, sample_weight=weights)
        return (
            model.center_history_,
            model.labels_,
            model.inertia_,
            model.predict(X[::2]),
            model.score(X[1::2]),
        )

    assert_identical(*screened(fit))


def test_a_batch_of_starts(screened):
    X = digits(300, 40, np.random.default_rng(0))
    model = KMeans(66, init="random", n_init=3, refine=False, random_state=0, backend="cuda")
    assert_identical(*screened(lambda: (model.fit(X).center_history_, model.labels_)))


def test_late_steps_spare_most_rows(screened):
    data = open_data(patches(2000, 48, None).astype("float32"), backend="cuda")
    run, shares = data.run(start_lloyd, data.take(np.arange(40))[None], Stopping(100, 0.0)), []
    while run.status[0] == Status.RUNNING:
        run.advance()
        shares.append(to_host(run._pass.screens[0].counts)[:, 0].sum() / data.n_rows)
    assert run.status[0] == Status.CONVERGED
    assert len(shares) > 2
    assert max(shares[1:]) < 0.5


@pytest.mark.parametrize(("family", "d"), [("text embeddings", 100), ("digits", 64)])
def test_few_rows_of_real_embeddings_are_rechecked(screened, family, d):
    X = to_device(np.ascontiguousarray(FAMILIES[family](1200, d, np.random.default_rng(0)), "float32"))
    rows, centers = X[256:], X[:256]
    labeller = ScreenedLabels(rows, Halves(rows, Frame.around(centers)), centers)
    labeller.label(centers, runtime.empty(len(rows), np.int32))
    assert 0 < to_host(labeller.counts)[:, 1].sum() <= 0.15 * len(rows)


@pytest.mark.parametrize("family", FAMILIES)
def test_rounding_stays_within_its_stated_error(screened, family):
    X = np.ascontiguousarray(FAMILIES[family](128, 50, np.random.default_rng(0)), "float32")
    halves = Halves(to_device(X), frame := Frame.around(to_device(X)), are_candidates=True)
    rounded = to_host(halves.words).view(np.float16)[: 128 * 64].reshape(2, 128, 32).swapaxes(0, 1)
    rounded = rounded.reshape(128, 64).astype(float)
    exact = np.clip((X.astype(float) - to_host(frame.middle)) * frame.scale, -(2**15), 2**15)
    errors, lengths = np.linalg.norm(exact - rounded[:, :50], axis=1), np.linalg.norm(rounded, axis=1)
    ratio, longest = to_host(halves.extremes).view(np.float32)
    assert not rounded[:, 50:].any()
    assert (errors <= to_host(halves.errors)).all()
    assert (errors <= ratio * (lengths + 16)).all()
    assert lengths.max() <= longest
    assert ratio < 2.0**-11


@pytest.mark.parametrize(
    ("card", "admitted", "warns"),
    [({}, True, False), ({"capability": "75"}, False, False), ({"tensor_core_error": 300}, False, True)],
)
def test_the_probe_admits_only_cards_that_keep_the_bound(card, admitted, warns, monkeypatch, recwarn):
    monkeypatch.setattr(screen, "LEAST_WORK", 0)
    X = long_sums(200, 40, np.random.default_rng(0)).astype("float32")
    model = KMeans(70, init=X[:70], max_iter=1, backend="numpy").fit(X[:70]).set_params(backend="cuda")
    with emulation(**card) as machine:
        model.predict(X)
        machine.launched.clear()
        labels = model.predict(X)
        names = [name for name, *_ in machine.launched]
    assert np.array_equal(labels, cdist(X, X[:70]).argmin(axis=1))
    assert names.count("screen_nearest") == admitted  # so the probe ran only once
    assert sum("tensor cores" in str(caught.message) for caught in recwarn) == warns


def test_the_screen_has_no_races(monkeypatch):
    monkeypatch.setattr(screened_neighbors, "LEAST_QUERIES", 0)
    monkeypatch.setattr(screen_probe, "_admitted", mock.Mock(return_value=True))
    monkeypatch.setattr(screen, "LEAST_WORK", 0)
    X = FAMILIES["duplicates"](400, 40, np.random.default_rng(0)).astype("float32")
    with emulation(sanitize=True) as machine:
        KMeans(130, init=X[:130], max_iter=3, backend="cuda").fit(X)
        metrics.nearest_neighbors(X, 3, backend="cuda")
    kernels = [kernel for kernel in runtime.Kernel.declared if kernel.file.startswith("screen")]
    assert {name.split("<")[0] for name, *_ in machine.launched} >= {kernel.name for kernel in kernels}
