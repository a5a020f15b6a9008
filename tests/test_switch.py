"""Choosing a back end."""

import numpy as np
import pytest

import gpuclust
from gpuclust import KMeans
from gpuclust.backends import switch
from gpuclust.backends.cuda import device
from gpuclust.inputs.opening import open_data
from tests.helpers import blobs

SMALL, LARGE = blobs(60, 2, 2)[0], blobs(10_000, 2, 2)[0]


def fitted_on(X=SMALL, **options):
    return KMeans(2, init=X[:2], max_iter=1, **options).fit(X).backend_


@pytest.fixture
def broken_gpu(monkeypatch):
    monkeypatch.setattr(device, "unusable_reason", lambda: "the driver is too old")
    monkeypatch.setattr(device, "gpu_present", lambda: True)
    switch._warn_once.cache_clear()


def test_argument_beats_context_beats_environment(monkeypatch):
    monkeypatch.setenv("GPUCLUST_BACKEND", "numba")
    assert fitted_on() == "numba"
    with gpuclust.use_backend("numpy"):
        assert fitted_on() == "numpy"
        assert fitted_on(backend="numba") == "numba"
    assert fitted_on() == "numba"
    monkeypatch.setenv("GPUCLUST_BACKEND", "gpu")
    with pytest.raises(ValueError, match="GPUCLUST_BACKEND"):
        fitted_on()


def test_cpu_compiles_only_for_large_work():
    assert [fitted_on(X, backend="cpu") for X in (SMALL, LARGE)] == ["numpy", "numba"]


def test_a_fit_of_few_wide_rows_is_compiled_but_one_pass_over_them_is_not():
    X = blobs(1000, 300, 8)[0]
    assert [KMeans(k, random_state=0, backend="cpu").fit(X).backend_ for k in (2, 16)] == [
        "numpy",
        "numba",
    ]
    assert open_data(X, backend="cpu", n_clusters=16).backend == "numpy"


def test_auto_takes_a_usable_gpu_for_large_or_device_data(monkeypatch):
    monkeypatch.setattr(device, "unusable_reason", lambda: None)
    calls = [
        (9_999, False, None),
        (10_000, False, None),
        (5, True, None),
        (5, False, "cuda"),
        (10**6, False, "numpy"),
    ]
    chosen = [switch.choose_backend("auto", n, 0, on_device, fitted) for n, on_device, fitted in calls]
    assert chosen == ["numba", "cuda", "cuda", "cuda", "numpy"]


def test_an_unusable_gpu_warns_once_or_raises_if_asked_for(broken_gpu):
    with pytest.warns(UserWarning, match="driver is too old") as caught:
        assert fitted_on(LARGE) == fitted_on(LARGE) == "numba"
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="driver is too old"):
        fitted_on(backend="cuda")
    assert gpuclust.available_backends() == ["numba", "numpy"]


@pytest.mark.filterwarnings("ignore:gpuclust is using the CPU")
@pytest.mark.parametrize("asked", ["auto", "cuda"])
def test_a_model_from_a_gpu_predicts_without_one(broken_gpu, asked):
    model = KMeans(2, random_state=0).fit(SMALL)
    model.backend, model.backend_ = asked, "cuda"
    assert np.array_equal(model.predict(SMALL), model.labels_)


def test_show_config(capsys):
    gpuclust.show_config()
    report = capsys.readouterr().out
    assert all(word in report for word in (gpuclust.__version__, np.__version__, "CPU threads", "numba"))
