"""However Numba is set up or broken, the result is right."""

import platform

import pytest

from tests.helpers import run_python

DISTANCE = """
import gpuclust
print(gpuclust.metrics.pairwise_distances([[0, 0]], [[3, 4]], backend="numba")[0, 0])
print("numba" in gpuclust.available_backends())
"""
FIT = """
import warnings, gpuclust
X = gpuclust.datasets.make_squares(6000, random_state=0)[0]
with warnings.catch_warnings(record=True) as caught:
    fits = [gpuclust.KMeans(5, init=X[:5], backend=b).fit(X) for b in ("cpu", "numba", "numpy")]
print(*{fit.backend_ for fit in fits}, len({fit.labels_.tobytes() for fit in fits}), len(caught))
"""


def test_an_install_with_no_writable_cache_folder_still_compiles():
    code = """
from numba.core import caching
def refuse(self): raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
"""
    assert run_python(code + DISTANCE).split() == ["5.0", "True"]


def test_a_damaged_cache_is_replaced(tmp_path):
    def run():
        assert run_python(DISTANCE, NUMBA_CACHE_DIR=str(tmp_path)).split() == ["5.0", "True"]

    run()
    damaged = [*tmp_path.rglob("*write_distances*.nbi"), *tmp_path.rglob("*fill_tiles*.nbc")]
    assert len(damaged) == 2
    for path in damaged:
        path.write_bytes(path.read_bytes()[:40])
    run()
    assert min(path.stat().st_size for path in damaged) > 40


def test_with_compilation_turned_off_numpy_does_the_work():
    assert run_python(FIT, NUMBA_DISABLE_JIT="1").split() == ["numpy", "1", "0"]


@pytest.mark.parametrize(
    "fault",
    [
        "import sys; sys.modules['numba'] = None",
        "from llvmlite import ir; del ir.IRBuilder.shuffle_vector",
    ],
)
def test_a_numba_that_cannot_compile_gives_one_warning(tmp_path, fault):
    assert run_python(fault + FIT, NUMBA_CACHE_DIR=str(tmp_path)).split() == ["numpy", "1", "1"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(("cpu_name", "features"), [("haswell", "+avx,+avx2,+fma"), ("generic", "")])
def test_processors_with_narrower_vectors_give_the_same_labels(tmp_path, cpu_name, features):
    code = """
import numpy as np, gpuclust
for dtype, d in (("f8", 45), ("f4", 3)):
    X = np.random.default_rng(0).random((9001, d)).astype(dtype)
    fits = [gpuclust.KMeans(70, init=X[:70], max_iter=6, backend=b).fit(X) for b in ("numpy", "numba")]
    print(np.array_equal(fits[0].labels_, fits[1].labels_))
for unit in (1e-25, 1, 1e25):
    X, y = np.random.default_rng(0).random((150, 2)).round(1) * unit, np.arange(150) % 40
    a, b = (gpuclust.metrics.silhouette_samples(X, y, backend=b) for b in ("numpy", "numba"))
    assert np.abs(a - b).max() < 2e-15
"""
    environment = {
        "NUMBA_CPU_NAME": cpu_name,
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    assert run_python(code, **environment).split() == ["True", "True"]
