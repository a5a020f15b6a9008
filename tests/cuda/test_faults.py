"""Faults injected through the stand-in: each names its cause and its fix, and spoils no later fit."""

import gc
import itertools
import os
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import numpy as np
import pynvml
import pytest

import gpuclust
from gpuclust import FuzzyCMeans, KMeans, metrics
from gpuclust.backends import switch
from gpuclust.backends.cuda import device, runtime
from tests.emulator import emulation, stand_in, to_device, to_host
from tests.helpers import assert_close, blobs

X = blobs(300, 3, 3)[0]


def fit(rows=X, model=KMeans, **options):
    return model(3, random_state=0, **{"backend": "cuda", **options}).fit(rows)


@pytest.mark.parametrize(
    ("fault", "present", "message"),
    [
        ({"driver_version": None}, False, "no NVIDIA driver.*Install"),
        ({"init_status": 100}, False, "finds no GPU.*nvidia-smi"),
        ({"init_status": 803}, True, "failed to start.*803"),
        ({"init_status": 3}, True, "forked.*spawn"),
        ({"driver_version": 11_040}, True, r"supports CUDA 11\.4.*Update the driver"),
        (
            {"cupy_major": None, "driver_version": 13_010},
            True,
            r"CuPy cannot be imported.*gpuclust\[cuda13\]",
        ),
        ({"cupy_major": 13}, True, r"cannot use the driver.*12\.9.*gpuclust\[cuda12\]"),
        ({"capability": "61"}, True, r"capability 6\.1.*needs 7\.5.*gpuclust\[cuda12\]"),
        ({"has_nvrtc": False}, True, r"NVRTC.*gpuclust\[cuda12\]"),
        ({"has_headers": False}, True, r"cannot compile.*headers.*gpuclust\[cuda12\]"),
    ],
)
def test_an_unusable_gpu(fault, present, message, monkeypatch, recwarn):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(switch, "GPU_ROWS", 100)
    switch._warn_once.cache_clear()
    with emulation(**fault):
        with pytest.raises(RuntimeError, match=message):
            fit()
        assert "cuda" not in gpuclust.available_backends()
        assert "unusable" in device.describe()[0]
        assert fit(backend="auto").backend_ == "numpy"
    assert sum("although there is a GPU" in str(caught.message) for caught in recwarn) == present


def test_hidden_gpus_are_no_fault(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with emulation(init_status=100):
        assert "CUDA_VISIBLE_DEVICES=''" in device.unusable_reason()
        assert not device.gpu_present()


def test_a_forked_child_asks_the_driver_again():
    with emulation() as machine:
        assert device.unusable_reason() is None
        machine.init_status = 3
        with mock.patch("os.getpid", return_value=os.getpid() + 1):
            assert "forked" in device.unusable_reason()


def test_cupy_is_not_imported_without_a_visible_gpu():
    code = "import sys, gpuclust; sys.exit('cuda' in gpuclust.available_backends() or 'cupy' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code], env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}) == 0


def test_nvml_is_needed_only_to_describe_gpus(monkeypatch):
    missing = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=missing))
    with emulation():
        assert fit().backend_ == "cuda"
        assert "NVML Shared Library Not Found" in device.describe()[-1]


def test_nvml_describes_each_gpu(monkeypatch):
    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlSystemGetDriverVersion": "575.1",
        "nvmlDeviceGetCount": 2,
        "nvmlDeviceGetHandleByIndex": object(),
        "nvmlDeviceGetName": "Card",
        "nvmlDeviceGetMemoryInfo": pynvml.c_nvmlMemory_t(total=8 * 10**9, free=6 * 10**9),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, mock.create_autospec(getattr(pynvml, name), return_value=answer))
    with emulation():
        assert device.describe()[-1] == "GPU 1: Card, 6.0 of 8.0 GB free"
    pynvml.nvmlShutdown.assert_called_once()


def test_a_failed_compile():
    with emulation(compiles=False) as machine:
        with pytest.raises(RuntimeError, match=r"(?s)could not compile.*Reinstall.*gpu-architecture"):
            fit()
        gc.collect()
        assert machine.used == 0
        machine.compiles = True
        assert fit().backend_ == "cuda"


@pytest.mark.parametrize("model", [KMeans, FuzzyCMeans])
def test_memory_runs_out_at_any_point_of_a_fit(model):
    with emulation() as machine:
        expected = fit(model=model).cluster_centers_
        for allowed in (count**3 // 4 + count for count in itertools.count()):
            machine.allocations_left = allowed
            try:
                found = fit(model=model).cluster_centers_
                break
            except MemoryError as error:
                assert "more than the GPU has free" in str(error)
            assert machine.used == 0  # without the garbage collector's help
    assert allowed > 20
    assert np.array_equal(found, expected)


def test_an_interrupted_fit_frees_its_memory():
    with emulation() as machine:
        with (
            mock.patch.object(runtime, "download", side_effect=KeyboardInterrupt),
            suppress(KeyboardInterrupt),
        ):
            fit()
        gc.collect()
        assert machine.used == 0
        assert fit().n_iter_ > 0
        assert machine.used == 0


def test_a_result_too_large_for_the_device_is_refused_before_the_fit():
    with emulation(memory=1_000_000) as machine:
        rows = to_device(blobs(5000, 2, 3)[0])
        with pytest.raises(MemoryError, match=r"memberships would need.*keep_memberships=False"):
            FuzzyCMeans(100).fit(rows)
        assert machine.counts["launches"] == 1
        with pytest.raises(MemoryError, match=r"0\.20 GB.*in blocks"):
            metrics.pairwise_distances(rows)


def test_the_current_device_and_stream_are_used_and_kept():
    with emulation() as machine, stand_in.cuda.Device(1), stand_in.cuda.Stream() as stream:
        fit()
        assert (
            {launch[1:] for launch in machine.launched} == {(1, stream)} == {(machine.device, machine.stream)}
        )


def test_a_sample_stays_on_the_device_of_the_input():
    with emulation() as machine:
        with stand_in.cuda.Device(1):
            rows = to_device(X)
        KMeans(3, max_samples=100).fit(rows)
        assert {device for _, device, _ in machine.launched} == {1}


def test_results_stay_on_the_device_of_the_input():
    with emulation() as machine:
        with stand_in.cuda.Device(1):
            rows = to_device(X)
        hard, fuzzy = fit(rows), fit(rows, FuzzyCMeans)
        distances = metrics.pairwise_distances(rows, to_device(X[:4]))
        results = (hard.labels_, hard.transform(rows), fuzzy.memberships_, fuzzy.predict(rows), distances)
        assert [result.device.id for result in results] == [1] * 5
        assert machine.device == 0
        assert_close(to_host(distances), metrics.pairwise_distances(X, X[:4], backend="numpy"))
        assert np.array_equal(to_host(hard.labels_), fit().labels_)
