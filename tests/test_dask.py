"""Dask arrays give the single-process result, on threads and on a real cluster."""

import os
import pickle
import signal

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, metrics, plot
from gpuclust.backends.dask import source
from gpuclust.backends.steps.runs import HostRun
from gpuclust.plot import _clustering
from tests import test_gapped as gaps
from tests.emulator import emulation
from tests.helpers import assert_close, blobs
from tests.test_partial_fit import fed
from tests.test_plot import assert_draws_rows_held_by, legend_texts, points

X, Y = blobs(3000, 4, 5, spread=2.5)
START = X[:5].copy()
LAYOUTS = {
    "even": lambda: da.from_array(X, chunks=(1000, 4)),
    "uneven and empty": lambda: da.from_array(X, chunks=((0, 1, 2500, 0, 499, 0), 4)),
    "by columns": lambda: da.from_array(X, chunks=(1700, 3)),
    "many": lambda: da.from_array(X, chunks=(150, 4)),
    "unknown sizes": lambda: (lambda rows: rows[rows[:, 0] < 1e9])(da.from_array(X, chunks=(800, 2))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_chunking_gives_the_single_process_fit(layout):
    rows = LAYOUTS[layout]()
    chunks = repr(rows.chunks)
    weights = np.random.default_rng(0).integers(0, 3, len(X))
    expected = KMeans(5, init=START).fit(X, sample_weight=weights)
    model = KMeans(5, init=START).fit(rows, sample_weight=da.from_array(weights, chunks=700))
    assert_close(model.cluster_centers_, expected.cluster_centers_, 1e-12)
    assert_close(model.inertia_, expected.inertia_, 1e-12)
    assert isinstance(model.labels_, da.Array)
    assert np.array_equal(model.labels_.compute(), expected.labels_)
    assert_close(model.transform(rows).compute(), expected.transform(X), 1e-9)
    assert_close(
        metrics.davies_bouldin_score(rows, model.labels_), metrics.davies_bouldin_score(X, expected.labels_)
    )
    assert repr(rows.chunks) == chunks


def test_fuzzy_results_are_lazy_and_pickle_to_the_host():
    rows = LAYOUTS["uneven and empty"]()
    model, expected = (FuzzyCMeans(5, random_state=0).fit(data) for data in (rows, X))
    assert isinstance(model.memberships_, da.Array)
    assert_close(model.predict_proba(rows).compute(), expected.memberships_, 1e-6)
    assert_close(pickle.loads(pickle.dumps(model)).memberships_, expected.memberships_, 1e-6)
    assert_close(
        metrics.xie_beni_score(rows, model.memberships_, model.cluster_centers_),
        metrics.xie_beni_score(X, expected.memberships_, expected.cluster_centers_),
    )


@pytest.mark.parametrize("init", ["k-means++", "random", "ward"])
def test_seeding_and_refinement_find_a_rare_cluster(init):
    rows, _ = blobs(150_000, 2, 3, spread=0.3, dtype=np.float32)
    rows[::30_000] += 5000
    model = KMeans(4, init=init, random_state=0).fit(da.from_array(rows, chunks=(40_000, 2)))
    assert np.bincount(model.labels_.compute()).min() == 5
    assert_close(
        model.cluster_centers_, KMeans(4, init=init, random_state=0).fit(rows).cluster_centers_, 1e-4
    )


def test_an_emptied_cluster_takes_the_farthest_row_of_any_chunk():
    start = np.vstack([START[:4], np.full(4, 1e3)])
    found = KMeans(5, init=start).fit(LAYOUTS["even"]())
    assert_close(found.cluster_centers_, KMeans(5, init=start).fit(X).cluster_centers_, 1e-12)


def test_search_for_k():
    rows, _ = blobs(2000, 3, 4, spread=0.4)
    search = BestK(k_range=range(2, 7), random_state=0).fit(da.from_array(rows, chunks=(700, 3)))
    assert search.best_k_ == 4
    assert isinstance(search.labels_, da.Array)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("index", ["vote", "gap"])
def test_search_of_rounded_rows(metric, index):
    rows = blobs(600, 3, 4, spread=0.5)[0].round()
    search = BestK(KMeans(metric=metric), k_range=range(1, 7), index=index, random_state=0)
    expected = search.fit(rows).scores_[index]
    search.fit(da.from_array(rows, chunks=(250, 3)))
    assert (search.best_k_, search.has_structure_, len(search.rounded_columns_)) == (4, True, 3)
    assert_close(search.scores_[index][1:], expected[1:], 1e-6)


def test_fuzzy_noise_is_flat():
    noise = da.from_array(np.random.default_rng(0).normal(size=(600, 9)), chunks=(250, 9))
    with pytest.warns(ConvergenceWarning, match="no clusters"):
        assert_close(FuzzyCMeans(4, random_state=0).fit(noise).memberships_.compute(), 0.25)


@pytest.mark.parametrize("masked", [False, True])
def test_a_bad_value_is_named_by_its_row_in_the_whole_array(masked):
    bad = X.copy()
    bad[2345, 1] = np.nan
    bad = np.ma.array(X, mask=np.isnan(bad)) if masked else bad
    with pytest.raises(ValueError, match="row 2345, column 1"):
        KMeans(2).fit(da.from_array(bad, chunks=(1000, 4), asarray=False))


@pytest.mark.parametrize(
    "call",
    [
        FLAME().fit,
        metrics.pairwise_distances,
        lambda rows: metrics.nearest_neighbors(rows, 3),
        lambda rows: metrics.silhouette_score(rows, Y),
        lambda rows: metrics.dunn_score(rows, Y),
    ],
)
def test_all_pairs_work_refuses_without_computing(call):
    def explode(chunk):
        raise AssertionError("the array was computed")

    with pytest.raises(TypeError, match=r"Dask array.*compute\(\)"):
        call(LAYOUTS["even"]().map_blocks(explode, meta=X[:0, :0]))


def test_chunks_run_on_the_backend_asked_for(backend):
    rows = da.from_array(X[:200], chunks=(120, 4))
    with da.core.config.set(scheduler="synchronous"):
        model = KMeans(5, init=START, max_iter=3).fit(rows)
        assert np.array_equal(model.labels_.compute(), KMeans(5, init=START, max_iter=3).fit(X[:200]).labels_)
    assert model.backend_ == backend


def test_a_cluster_gives_the_same_fit_even_if_a_worker_is_killed(monkeypatch):
    options = {"init": START, "tol": 0, "max_iter": 6}
    expected = KMeans(5, **options).fit(X)
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        rows = LAYOUTS["even"]()
        calm = KMeans(5, **options).fit(rows)
        assert_close(calm.cluster_centers_, expected.cluster_centers_, 1e-12)
        assert np.array_equal(calm.labels_.compute(), expected.labels_)
        fuzzy = FuzzyCMeans(5, m=2, **options)
        assert_close(fuzzy.fit(rows).cluster_centers_, fuzzy.fit(X).cluster_centers_, 1e-10)

        advance, killed = HostRun.advance, []

        def advance_and_kill(run):
            if run.n_iter[0] == 2 and not killed:
                holder = next(worker for worker, keys in client.has_what().items() if keys)
                killed.append(client.run(os.getpid, workers=[holder])[holder])
                os.kill(killed[0], signal.SIGKILL)
            advance(run)

        monkeypatch.setattr(HostRun, "advance", advance_and_kill)
        shaken = KMeans(5, **options).fit(rows)
        assert killed
        assert np.array_equal(shaken.cluster_centers_, calm.cluster_centers_)
        assert np.array_equal(shaken.labels_.compute(), expected.labels_)


@pytest.mark.filterwarnings("error")
def test_plots():
    assert_draws_rows_held_by(lambda rows: da.from_array(rows, chunks=(70, 1)))


@pytest.mark.filterwarnings("error")
def test_a_long_dask_array_is_not_gathered(monkeypatch):
    monkeypatch.setattr(_clustering, "_DASK_ROWS", 100)
    X, y = blobs(1000, 2, 3, spread=0.1)
    held = da.from_array(X, chunks=(300, 2))
    ax = plot.clusters(held, KMeans(3, random_state=0).fit(held), y)
    assert len(points(ax.collections[0])) == 100
    assert "0 misassigned" in legend_texts(ax)
    assert ax.texts[0].get_text() == "100 of 1,000 rows drawn; counts are of 100"


@pytest.mark.parametrize(
    "model",
    [
        KMeans(3, n_init=1),
        KMeans(3, n_init=1, init="ward", max_samples=2000),
        FuzzyCMeans(3, keep_memberships=False),
        BestK(KMeans(refine=False), k_range=[2, 3, 4]),
        BestK(k_range=[2, 3, 4], index="dunn"),
        BestK(k_range=[2, 3, 4], index="gap"),
    ],
    ids=str,
)
def test_the_client_gathers_a_bounded_number_of_bytes(monkeypatch, model):
    (rows, y), taken, take = blobs(2400, 50, 3), [], source.DaskSource.stored_rows
    monkeypatch.setattr(source, "GATHERED_BYTES", rows.nbytes // 8)
    monkeypatch.setattr(
        source.DaskSource, "stored_rows", lambda data, at: taken.append(len(at)) or take(data, at)
    )
    labels = model.set_params(random_state=0).fit_predict(da.from_array(rows, chunks=(1300, 50)))
    assert 0 < max(taken) <= len(rows) // 8
    assert len(set(zip(labels.compute(), y, strict=True))) == len(set(labels.compute())) == 3


@pytest.mark.parametrize(
    ("d", "k", "backend", "uploads"),
    [
        (2, 70, "auto", False),
        (16, 5, "auto", False),
        (40, 5, "auto", False),
        (17, 64, "auto", True),
        (2, 5, "cuda", True),
    ],
)
def test_auto_uploads_numpy_chunks_only_where_that_pays(d, k, backend, uploads):
    rows = blobs(10_000, d, 5, dtype="float32")[0]
    with emulation() as machine, dask.config.set(scheduler="synchronous"):
        model = KMeans(k, init=rows[:k], max_iter=2, backend=backend).fit(
            da.from_array(rows, chunks=(5000, d))
        )
        assert model.labels_.compute().max() < k
    assert (model.backend_ == "cuda") == uploads
    assert (machine.counts["uploads_bytes"] > rows.nbytes) == uploads


@pytest.mark.parametrize("estimator", gaps.ESTIMATORS)
@pytest.mark.parametrize("gathered", [1 << 28, 2_000])
def test_gapped_chunks_give_what_one_array_does(estimator, gathered, monkeypatch):
    monkeypatch.setattr("gpuclust.backends.dask.source.GATHERED_BYTES", gathered)
    X, estimator = gaps.gapped(400, 6, 3)[0], clone(estimator).set_params(metric="correlation", tol=1e-9)
    X[:100], X[399] = blobs(400, 6, 3)[0][:100], np.nan
    with pytest.warns(UserWarning, match=gaps.VOID):
        found, expected = (clone(estimator).fit(rows) for rows in (da.from_array(X, chunks=(100, -1)), X))
    assert isinstance(found.labels_, da.Array) and np.array_equal(found.labels_.compute(), expected.labels_)
    assert_close(found.cluster_centers_, expected.cluster_centers_, 1e-6)
    if isinstance(found, FuzzyCMeans):
        assert_close(found.memberships_.compute(), expected.memberships_, 1e-5)


@pytest.mark.filterwarnings("ignore:The best k")
def test_masked_chunks_and_a_search_with_missing_cells():
    gaps.assert_missing_cells_count(lambda X: da.ma.masked_invalid(da.from_array(X, chunks=(25, -1))))
    rows = da.from_array(gaps.gapped(70, 6, 3)[0], chunks=(30, -1))
    assert BestK(gaps.ESTIMATORS[0], k_range=[2, 3], random_state=0).fit(rows).best_k_ == 3


@pytest.mark.parametrize("kind", [KMeans, FuzzyCMeans])
def test_a_batch_may_be_in_chunks(kind):
    found, expected = (fed(kind(5, random_state=0), rows, 2) for rows in (LAYOUTS["even"](), X))
    assert_close(found.cluster_centers_, expected.cluster_centers_, 1e-4)
