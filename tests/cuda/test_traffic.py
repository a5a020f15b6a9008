"""How often a fit launches, transfers and waits, and how much device memory it takes."""

from unittest import mock

import numpy as np
import pytest

from gpuclust import FuzzyCMeans, KMeans, metrics
from gpuclust.algorithms.kmeans import search
from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.backends.cuda import runtime
from gpuclust.backends.steps.runs import Stopping
from gpuclust.backends.steps.seeding import seed_plus_plus
from gpuclust.inputs.opening import open_data
from tests.emulator import emulation, to_device
from tests.helpers import blobs

X = np.random.default_rng(0).random((6000, 4), np.float32)


def traffic(call):
    with emulation() as machine:
        call()
    return machine


@pytest.mark.parametrize(("k", "launches", "waits"), [(40, 0, 0), (1200, 4 * 16, 2)])
def test_lloyd_steps_need_no_transfer_and_with_few_sums_no_launch(k, launches, waits):
    def fit(steps):
        options = {"max_iter": steps, "threshold": -1.0}
        data = open_data(X[:3000], backend="cuda")
        assert lloyd(data, X[None, :k], Stopping(**options)).n_iter == steps

    more = traffic(lambda: fit(24)).counts - traffic(lambda: fit(8)).counts
    assert (more["launches"], more["waits"], more["uploads"]) == (launches, waits, 0)


@pytest.mark.parametrize(("d", "k"), [(2, 3), (16, 8), (50, 20)])
def test_a_default_fit_of_separate_clusters_makes_80_launches_and_10_waits(d, k):
    rows = blobs(10_000, d, k, dtype="float32")[0]
    counts = traffic(lambda: KMeans(k, random_state=0, backend="cuda").fit(rows)).counts
    assert counts["launches"] + counts["routines"] <= 80
    assert counts["waits"] <= 10
    assert counts["memory queries"] <= 2


def test_a_round_of_swaps_among_overlapping_clusters_adds_at_most_three_waits(monkeypatch):
    monkeypatch.setattr(search, "merge", merge := mock.Mock(wraps=search.merge))
    rows = np.random.default_rng(0).random((10_000, 3), np.float32)
    counts = traffic(lambda: KMeans(7, random_state=0, backend="cuda").fit(rows)).counts
    assert merge.call_count > 1
    assert counts["launches"] + counts["routines"] <= 25 + 19 * merge.call_count
    assert counts["waits"] <= 8 + 3 * merge.call_count


def test_a_fuzzy_step_is_two_launches_and_no_transfer():
    def fit(steps):
        assert FuzzyCMeans(9, m=2, init=X[:9], max_iter=steps, tol=0, backend="cuda").fit(X).n_iter_ == steps

    more = traffic(lambda: fit(24)).counts - traffic(lambda: fit(8)).counts
    assert (more["launches"], more["waits"], more["uploads"]) == (2 * 16, 2, 0)


def test_restarts_share_their_launches():
    def fit(starts):
        KMeans(9, init="random", n_init=starts, refine=False, max_iter=5, random_state=0, backend="cuda").fit(
            X
        )

    few, many = (traffic(lambda starts=starts: fit(starts)).counts for starts in (2, 30))
    assert (many["launches"], many["waits"]) == (few["launches"], few["waits"])


def test_plus_plus_is_one_launch():
    with emulation() as machine:
        data = open_data(X[:900], backend="cuda")
        machine.counts.clear()
        data.run(seed_plus_plus, np.random.default_rng(0).random((3, 50, 4)))
    assert (machine.counts["launches"], machine.counts["waits"], machine.counts["uploads"]) == (1, 1, 1)


def test_host_rows_are_uploaded_once():
    counts = traffic(lambda: KMeans(5, random_state=0, backend="cuda").fit(X)).counts
    assert X.nbytes <= counts["uploads_bytes"] < 1.5 * X.nbytes


def test_device_rows_never_visit_the_host():
    with emulation() as machine:
        model = KMeans(5, init=X[:5], max_iter=8).fit(rows := to_device(X))
        model.predict(rows), model.transform(rows)
    assert machine.counts["downloads_bytes"] < len(X)


def test_a_call_is_done_with_its_device_input_when_it_returns(monkeypatch):
    with emulation() as machine:
        model, waited_after = KMeans(5, init=X[:5], max_iter=1).fit(rows := to_device(X[:300])), []
        monkeypatch.setattr(runtime, "wait", lambda: waited_after.append(len(machine.launched)))
        for call in (model.predict, model.transform, lambda rows: metrics.nearest_neighbors(rows, 3)):
            call(rows)
            assert waited_after[-1:] == [len(machine.launched)]


@pytest.mark.parametrize("model", [KMeans(300), FuzzyCMeans(300, m=2, keep_memberships=False)], ids=type)
def test_no_array_of_rows_times_clusters(model):
    model.set_params(init=X[:300], max_iter=2, backend="cuda")
    assert traffic(lambda: model.fit(X)).peak < 2 * X.nbytes + 48 * len(X)
