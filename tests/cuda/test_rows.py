"""Device rows give the same range, faults and working values as host rows."""

import numpy as np
import pytest

from gpuclust import KMeans
from gpuclust.backends.cuda.executor import EXECUTOR
from gpuclust.backends.steps.scan import scan
from gpuclust.inputs.opening import open_data
from tests.emulator import to_device, to_host
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("cuda")
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
LAYOUTS = {
    "C": lambda X, place: place(X),
    "Fortran": lambda X, place: place(np.asfortranarray(X)),
    "strided": lambda X, place: place(np.repeat(X[::-1], 2, axis=1))[::-1, ::2],
    "unaligned": lambda X, place: place(np.append(X.ravel()[:1], X))[1:].reshape(X.shape),
}


def values_of(dtype, shape=(301, 4)):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.random(shape) < 0.5 if dtype.kind == "b" else (rng.standard_normal(shape) * 9).astype(dtype)


def assert_same_rows(X, placed, metric="euclidean", atol=0.0):
    ours, reference = (
        open_data(placed, backend="cuda", metric=metric),
        open_data(X, backend="numpy", metric=metric),
    )
    for side in ("low", "high"):
        assert np.array_equal(
            getattr(ours.run(scan, metric), side), getattr(reference.run(scan, metric), side)
        )
    picks, whole = np.array([5, 0, len(X) - 1, 5]), to_host(ours.whole())
    assert whole.dtype == reference.space.dtype
    assert_close(whole, reference.whole(), 0, atol)
    assert np.array_equal(ours.take(picks), whole[picks])


def assert_same_rows_in_every_layout(dtype, place):
    X = values_of(dtype)
    for layout in LAYOUTS.values():
        assert_same_rows(X, layout(X, place))


@pytest.mark.parametrize("place", [np.asarray, to_device])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "bool", *INTEGERS])
def test_every_type_and_layout(dtype, place):
    assert_same_rows_in_every_layout(dtype, place)


@pytest.mark.parametrize("dtype", [">f4", ">i2", np.longdouble])
def test_types_that_only_the_host_has(dtype):
    X = values_of("int16").astype(dtype)
    assert_same_rows(X, X)


@pytest.mark.parametrize(
    ("dtype", "unit", "offset"),
    [
        ("float16", 1e-6, 0),
        ("float32", 1e-42, 0),
        ("float32", 1e30, 0),
        ("float32", 1, 1e6),
        ("float64", 1e-310, 0),
    ],
)
def test_subnormal_huge_and_offset_values_are_exact(dtype, unit, offset):
    X = (values_of("float64") * unit + offset).astype(dtype)
    assert_same_rows(X, to_device(X))


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
@pytest.mark.parametrize("d", [2, 5, 33, 300])
def test_normalised_rows(metric, d):
    X = values_of("float64", (70, d)) * np.logspace(-300, 300, 70)[:, None]
    assert_same_rows(X, to_device(X), metric, 1e-13)
    assert_same_rows(values_of("float32", (70, d)), values_of("float32", (70, d)), metric, 3e-7)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_first_fault_is_found(dtype):
    X = values_of(dtype, (900, 270))
    X[[700, 400]] = 0
    X[300] = 3
    assert [
        EXECUTOR.open(to_device(X), 50).run(scan, metric).flat_row for metric in ("cosine", "correlation")
    ] == [
        450,
        350,
    ]
    X[800, 0], X[650, 269], X[650, 260] = np.inf, -np.inf, np.nan
    assert EXECUTOR.open(to_device(X), 50).run(scan, "cosine").bad_cell == (700, 260)


@pytest.mark.parametrize("d", [2, 4, 16, 20])
def test_rows_that_are_not_aligned_for_wide_loads(d):
    X = values_of("float32", (300, d))
    fits = [KMeans(3, init=X[:3]).fit(LAYOUTS[name](X, to_device)) for name in ("C", "unaligned")]
    assert np.array_equal(fits[0].cluster_centers_, fits[1].cluster_centers_)
