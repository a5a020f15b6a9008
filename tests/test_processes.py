"""Threads, forks, interrupts, imports and memory."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from gpuclust import FuzzyCMeans, KMeans
from gpuclust.backends.dense import DenseSource
from gpuclust.host import threads
from tests.helpers import blobs, run_python

cpu = pytest.mark.parametrize("name", ["numpy", "numba"])
both = pytest.mark.parametrize("kind", [KMeans, FuzzyCMeans])


def fingerprint(kind=KMeans, name="numba", n=40_000):
    X, _ = blobs(n, 20, 9, spread=6, dtype=np.float32)
    model = kind(12, max_iter=8, random_state=0, backend=name).fit(X)
    return model.cluster_centers_.tobytes(), model.labels_.tobytes(), model.objective_


@cpu
@both
def test_bits_do_not_depend_on_the_thread_count(monkeypatch, kind, name):
    results = set()
    for count in (1, 2, 5):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        results.add(fingerprint(kind, name))
    assert len(results) == 1


@both
def test_one_seed_gives_the_same_bits(backend, kind):
    X, _ = blobs(200, 3, 5, spread=4, dtype=np.float32)
    first, second = (kind(4, n_init=1, max_iter=10, random_state=5).fit(X) for _ in range(2))
    assert first.cluster_centers_.tobytes() == second.cluster_centers_.tobytes()
    assert np.array_equal(first.labels_, second.labels_)


def test_omp_num_threads_lowers_the_thread_count(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert threads.thread_count() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "9999")
    with threadpool_limits(joblib.cpu_count()):
        assert threads.thread_count() == joblib.cpu_count()


@cpu
@pytest.mark.parametrize("api", [None, "blas", "openmp"])
def test_a_threadpoolctl_limit_keeps_a_fit_on_one_thread(monkeypatch, name, api):
    workers, rows = set(), DenseSource.rows
    monkeypatch.setattr(DenseSource, "rows", lambda *args: workers.add(threading.get_ident()) or rows(*args))
    before = threadpool_info()
    with threadpool_limits(1, user_api=api):
        fingerprint(name=name)
    assert workers == {threading.get_ident()}
    assert all(library in threadpool_info() for library in before)


@cpu
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fits_in_threads_and_after_fork(name):
    expected = fingerprint(name=name)
    before = threadpool_info()
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: fingerprint(name=name), range(3))) == {expected}
    assert threadpool_info() == before
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(fingerprint, (KMeans, name)).get(60) == expected


def test_fits_under_joblib():
    assert joblib.Parallel(2)(joblib.delayed(fingerprint)() for _ in range(2)) == [fingerprint()] * 2


@cpu
def test_ctrl_c_stops_a_fit_and_the_next_one_works(name, request):
    import _thread

    # A shell starts background jobs with Ctrl-C ignored, and the fit below would then never end.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    X, _ = blobs(60_000, 8, 3)
    expected = fingerprint(FuzzyCMeans, name, 6000)
    model = FuzzyCMeans(40, m=2, init=X[:40], tol=0, max_iter=10**8, backend=name)
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X)
    assert not hasattr(model, "n_features_in_")
    assert fingerprint(FuzzyCMeans, name, 6000) == expected


def test_an_error_on_one_thread_stops_the_others():
    done = []

    def work(item):
        done.append(item)
        time.sleep(0.001)
        if item == 3:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        threads.for_each(work, range(5000))
    assert len(done) < 5000


def test_import_and_small_fits_load_nothing_heavy():
    code = """
import sys, gpuclust
heavy = lambda: sorted({"cupy", "numba", "matplotlib", "dask"} & set(sys.modules))
print(heavy())
from sklearn.datasets import load_iris
X, y = load_iris(return_X_y=True)
for model in (gpuclust.KMeans(), gpuclust.FuzzyCMeans(), gpuclust.FLAME(), gpuclust.BestK()):
    model.fit(X).predict(X)
gpuclust.metrics.silhouette_score(X, y)
print(heavy())
"""
    assert run_python(code).split() == ["[]", "[]"]


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    "model", [KMeans(4, max_iter=3), FuzzyCMeans(4, max_iter=2, keep_memberships=False)], ids=str
)
def test_a_memmap_is_never_copied_whole(tmp_path, monkeypatch, model, metric):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    X = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", ">f8", (400_000, 64))
    X.reshape(100, -1, 64)[:] = blobs(4000, 64, 4)[0]
    model = model.set_params(metric=metric, random_state=0, backend="numba").fit(X[:6000])
    assert peak_bytes(lambda: model.fit(X).predict(X)) < X.nbytes / 2


@cpu
def test_many_fits_leave_memory_flat(name):
    X, _ = blobs(400, 3, 3)
    model = KMeans(3, init=X[:3], backend=name)

    def fits(count):
        for _ in range(count):
            model.fit(X)

    fits(5)
    assert peak_bytes(lambda: fits(500)) < peak_bytes(lambda: fits(5)) + 300_000


def test_ctrl_c_while_numba_is_imported_leaves_the_next_fit_working():
    script = """
import signal, sys, threading, gpuclust
signal.signal(signal.SIGINT, signal.default_int_handler)
main = threading.get_ident()
def interrupt(event, arguments, pending=["numba.core.dispatcher"]):
    if event == "import" and arguments[0] in pending:
        pending.clear()
        signal.pthread_kill(main, signal.SIGINT)
sys.addaudithook(interrupt)
model = gpuclust.KMeans(2, backend="numba")
try:
    model.fit([[0], [1], [9]])
except KeyboardInterrupt:
    print(model.fit_predict([[0], [1], [9]]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "[0 0 1]\n", done.stderr


def test_a_fit_in_a_thread_that_outlives_the_main_one():
    code = """
import threading, gpuclust
X, _ = gpuclust.datasets.make_squares(200_000, random_state=0)
model = gpuclust.KMeans(5, init=X[:5], max_iter=2, backend="numpy").fit(X)
def late():
    threading.main_thread().join()
    print(model.fit(X).n_iter_)
threading.Thread(target=late).start()
"""
    assert run_python(code).strip() == "2"
