"""Data as users hold it gives the clean result, or an error that names the cause."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import NotFittedError

from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, metrics
from tests.helpers import blobs

PIXELS = (blobs(90, 3, 3)[0] * 8 + 120).astype(np.uint8)
LABELS = np.arange(90) % 3


def memmap(folder):
    np.save(folder / "rows.npy", PIXELS.astype(np.float32))
    return np.load(folder / "rows.npy", mmap_mode="r")


def unaligned(_):
    return np.frombuffer(b"." + PIXELS.astype(np.float32).tobytes(), np.float32, offset=1).reshape(
        PIXELS.shape
    )


FORMS = {
    "uint8": (lambda _: PIXELS, "f4"),
    "int16": (lambda _: PIXELS.astype(np.int16), "f4"),
    "int64": (lambda _: PIXELS.astype(np.int64), "f8"),
    "float16": (lambda _: PIXELS.astype(np.float16), "f4"),
    "long double": (lambda _: PIXELS.astype(np.longdouble), "f8"),
    "big-endian": (lambda _: PIXELS.astype(">f4"), "f4"),
    "Fortran": (lambda _: np.asfortranarray(PIXELS, np.float64), "f8"),
    "strided": (lambda _: np.repeat(PIXELS.astype("f4")[::-1], 2, axis=1)[::-1, ::2], "f4"),
    "unaligned": (unaligned, "f4"),
    "memmap": (memmap, "f4"),
    "list": (lambda _: PIXELS.tolist(), "f8"),
    "objects": (lambda _: PIXELS.astype(object), "f8"),
    "unmasked": (lambda _: np.ma.array(PIXELS), "f4"),
}


def assert_gives_the_clean_arrays_bits(make, dtype, metric):
    X = make()
    model, clean = (KMeans(3, init=PIXELS[:3], metric=metric).fit(rows) for rows in (X, PIXELS.astype(dtype)))
    assert model.cluster_centers_.dtype == dtype
    assert np.array_equal(model.cluster_centers_, clean.cluster_centers_)
    assert np.array_equal(model.predict(X), clean.labels_)
    assert np.array_equal(np.asarray(make(), float), np.asarray(X, float))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_clean_arrays_bits(backend, form, metric, tmp_path):
    make, dtype = FORMS[form]
    assert_gives_the_clean_arrays_bits(lambda: make(tmp_path), dtype, metric)


def assert_reads_booleans(wrap):
    bits = PIXELS > 120
    found = metrics.pairwise_distances(wrap(bits), metric="manhattan")
    assert np.array_equal(found, (bits[:, None] != bits).sum(axis=2))


def test_booleans(backend):
    assert_reads_booleans(np.asarray)


def spoiled(value):
    X = PIXELS.astype(float if isinstance(value, float) else object)
    X[7, 2] = X[8, 0] = value
    return X


BAD = {
    "NaN": (spoiled(np.nan), "NaN, first at row 7, column 2"),
    "infinity": (spoiled(-np.inf), "infinity, first at row 7, column 2"),
    "None": (spoiled(None), "row 7, column 2"),
    "masked": (np.ma.array(PIXELS, mask=np.isnan(spoiled(np.nan))), "row 7, column 2"),
    "strings": (PIXELS.astype(str), "not real numbers"),
    "1-D": (PIXELS[:, 0], r"reshape\(-1, 1\)"),
    "3-D": (PIXELS.reshape(9, 10, 3), r"reshape\(-1, 3\)"),
    "path": ("rows.csv", "load files"),
    "no rows": (PIXELS[:0], "0 sample"),
    "no columns": (PIXELS[:, :0], "0 feature"),
    "ragged": ([[1, 2], [3]], "ragged"),
    "complex": (PIXELS * 1j, "Complex"),
    "sparse": (scipy.sparse.coo_array(PIXELS[0]), "Reshape"),
    "too wide": (np.broadcast_to(1.0, (90, 2**21)), "limit"),
    "too long": (np.broadcast_to(1.0, (2**41, 1)), "limit"),
}
CALLS = {
    "KMeans": KMeans(3).fit,
    "FuzzyCMeans": FuzzyCMeans().fit,
    "FLAME": FLAME().fit,
    "BestK": BestK().fit,
    "pairwise": metrics.pairwise_distances,
    "neighbours": lambda X: metrics.nearest_neighbors(X, 2),
    "index": lambda X: metrics.davies_bouldin_score(X, LABELS),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("case", BAD)
def test_bad_rows_are_explained(case, call):
    X, message = BAD[case]
    with pytest.raises(ValueError, match=message):
        CALLS[call](X)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("n", "d", "dtype"), [(3001, 1, "f4"), (3001, 3, "f8"), (70, 300, "f2")])
def test_every_backend_finds_the_first_bad_cell(backend, value, n, d, dtype):
    X = np.ones((n, d), dtype)
    X[-1, 0] = X[n - 2, -1] = value
    with pytest.raises(ValueError, match=f"row {n - 2}, column {d - 1}"):
        KMeans(1).fit(X)


@pytest.mark.parametrize(("d", "k"), [(2, 1), (2, 5), (64, 80)])
def test_predict_notices_bad_and_huge_values(backend, d, k):
    X, _ = blobs(200, d, k, dtype=np.float32)
    model = KMeans(k, init=X[:k], max_iter=1).fit(X)
    for row, value in [(0, np.nan), (77, np.inf), (199, -np.inf)]:
        bad = X.copy()
        bad[row, 1] = value
        with pytest.raises(ValueError, match=f"row {row}, column 1"):
            model.predict(bad)
    X[5] = 1e25
    labels = model.predict(X)
    assert 0 <= labels[5] < k
    assert np.array_equal(np.delete(labels, 5), np.delete(model.labels_, 5))


@pytest.mark.parametrize(("metric", "value"), [("cosine", 0), ("correlation", 0.1)])
def test_a_row_without_direction_or_shape_is_named(backend, metric, value):
    X = PIXELS.astype(np.float32)
    X[[41, 60]] = value
    with pytest.raises(ValueError, match="row 41"):
        FuzzyCMeans(metric=metric).fit(X)


@pytest.mark.parametrize("estimator", [KMeans(3), FuzzyCMeans(3)])
def test_scikit_fuzzys_layout_suggests_transposing(estimator):
    with pytest.raises(ValueError, match=r"X\.T"):
        estimator.fit(np.zeros((3, 1_000_000), np.float32))


def test_masks_count_in_a_list_of_rows():
    with pytest.raises(ValueError, match="row 1, column 0"):
        KMeans(2).fit([np.ma.masked_less(row, 0) for row in ([1, 2], [-9, 3], [4, 5])])


@pytest.mark.filterwarnings("error")
def test_narrow_numpy_integers_serve_as_parameters():
    model = KMeans(np.int8(50), max_samples=np.uint8(80), n_init=np.int8(1))
    assert len(set(model.fit_predict(PIXELS, None, np.ones(90)))) == 50


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [(KMeans, "n_clusters", value) for value in (0, 91, 2.0, True, "3", 2**21)]
    + [(FuzzyCMeans, "m", value) for value in (1, 0.5, np.nan, np.inf, "two", None)]
    + [(KMeans, "init", value) for value in ("best", None, np.ones((2, 3)), np.full((8, 3), np.nan))]
    + [
        (KMeans, name, "other")
        for name in ("metric", "objective", "backend", "refine", "n_init", "random_state")
    ]
    + [(FuzzyCMeans, name, -1) for name in ("tol", "max_iter", "n_init", "max_samples")],
)
def test_bad_parameters_are_named_and_leave_the_model_unfitted(kind, name, value):
    model = kind(**{name: value})
    with pytest.raises(ValueError, match=name):
        model.fit(PIXELS)
    with pytest.raises(NotFittedError):
        model.predict(PIXELS)


@pytest.mark.parametrize(
    "weights", [np.zeros(90), -np.ones(90), np.ones(89), np.ones((90, 2)), np.full(90, np.nan), ["a"] * 90]
)
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        KMeans(2).fit(PIXELS, sample_weight=weights)


@pytest.mark.parametrize("name", ["numpy", "numba"])
def test_results_too_large_are_refused_with_their_size(name):
    X = np.zeros((2_000_000, 1), np.float32)
    with pytest.raises(MemoryError, match=r"16,000\.00 GB.*blocks"):
        metrics.pairwise_distances(X, backend=name)
    with pytest.raises(MemoryError, match=r"8,000\.00 GB.*keep_memberships=False"):
        FuzzyCMeans(1_000_000, backend=name).fit(X)
