"""The indices on device arrays, and on data that does not fit the GPU."""

import numpy as np
import pytest

from gpuclust import BestK, KMeans, datasets, metrics, use_backend
from gpuclust.algorithms.selection.rows import SearchRows
from gpuclust.backends.cuda import runtime
from tests.emulator import emulation, to_device, to_host
from tests.helpers import assert_close, blobs
from tests.index_references import fuzzy_indices, hard_indices, silhouettes
from tests.test_metrics import assert_all_indices
from tests.test_metrics_fuzzy import all_fuzzy_indices, fuzzy_clustering

LINEAR = (metrics.davies_bouldin_score, metrics.score_function, metrics.i_score, metrics.sv_score)


@pytest.mark.parametrize(
    "names",
    [np.array([0, 1, 2, 3], np.int32), np.array([-1, 9, 4, 2], np.int8), [10**12, 0, 1, 2], [0.5, 1, 2, 3]],
)
def test_device_rows_and_labels(cuda, names):
    X, codes = blobs(70, 3, 4, spread=4, dtype=np.float32)
    rows, labels = to_device(np.asfortranarray(X)), to_device(np.take(names, codes))
    kept = codes > 0
    assert_all_indices(rows, labels, 2e-6, hard_indices(X[kept], codes[kept]), ignore_label=names[0])
    assert_close(to_host(metrics.silhouette_samples(rows, labels)), silhouettes(X, codes), 0, 1e-6)


@pytest.mark.parametrize("backend", ["cuda", "numpy"])
@pytest.mark.parametrize("rows_moved, rest_moved", [(True, True), (True, False), (False, True)])
def test_arguments_in_any_mix_of_places(cuda, backend, rows_moved, rest_moved):
    X, U, centers = fuzzy_clustering(60, 2, 3)
    labels = U.argmax(axis=1)
    rows, rest = (to_device if moved else np.asarray for moved in (rows_moved, rest_moved))
    with use_backend(backend):
        found = all_fuzzy_indices(rows(X), rest(np.asfortranarray(U)), rest(centers), 2)
        assert_all_indices(rows(X), rest(labels), 1e-10, hard_indices(X, labels))
    assert found == pytest.approx(fuzzy_indices(X, U, centers, 2))


def test_device_rows_never_reach_the_host():
    def downloaded(n):
        X, U, centers = fuzzy_clustering(n, 16, 3)
        with emulation() as machine:
            rows, labels, shares = map(to_device, (X, U.argmax(axis=1) - 1, U))
            for function in (metrics.davies_bouldin_score, metrics.i_score):
                function(rows, labels)
            metrics.xie_beni_score(rows, shares, centers)
            linear = machine.counts["downloads_bytes"]
            metrics.silhouette_score(rows, labels)
            return np.array([linear, machine.counts["downloads_bytes"]])

    # The silhouette brings back a label and three sums a row.
    assert (downloaded(400) - downloaded(300)).tolist() == [0, 100 * 28]


def test_streaming_changes_no_bit():
    X, U, centers = fuzzy_clustering(3000, 8, 3)

    def results(**settings):
        with emulation(**settings) as machine, use_backend("cuda"):
            found = [function(X, U.argmax(axis=1)) for function in LINEAR]
            return [*found, metrics.partition_entropy(U), metrics.xie_beni_score(X, U, centers)], machine.peak

    streamed, peak = results(memory=X.nbytes // 2, seed=1)
    assert streamed == results()[0] and peak < X.nbytes


@pytest.mark.parametrize("d", [2, 20])
def test_a_long_reduction_is_cut_into_launches(cuda, monkeypatch, d):
    X, labels = blobs(1100, d, 3, spread=4, dtype=np.float32)

    def results():
        return metrics.silhouette_score(X, labels, backend="cuda"), metrics.cop_score(
            X, labels, backend="cuda"
        )

    at_once = results()
    monkeypatch.setattr(runtime, "work_per_wait", lambda dtype: 1.0)
    monkeypatch.setattr(runtime, "multiprocessors", lambda: 1)
    assert results() == at_once


def test_a_search_of_device_rows_leaves_its_labels_there(cuda):
    X = datasets.make_squares(100, random_state=0)[0]
    search = BestK(k_range=[4, 5, 6], backend="cuda", random_state=0)
    on_host = search.fit(X).labels_
    assert search.best_k_ == 5
    assert np.array_equal(to_host(search.fit(to_device(X)).labels_), on_host)


def test_a_search_uploads_its_rows_once(monkeypatch):
    monkeypatch.setattr(SearchRows, "has_groups", lambda *_: True)  # its folds are as large as these rows
    X = blobs(400, 16, 3)[0]
    with emulation() as machine:
        search = BestK(KMeans(refine=False), k_range=[2, 3, 4], backend="cuda", random_state=0).fit(X)
    assert search.best_k_ == 3 and X.nbytes < machine.counts["uploads_bytes"] < 2 * X.nbytes
