"""The search of the default k-means: its steps against plain formulas, and its quality as a rate."""

import pickle

import numpy as np
import pytest
import sklearn.cluster
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

from gpuclust import KMeans
from gpuclust.algorithms.kmeans import budget
from gpuclust.algorithms.kmeans.clusters import Clusters, settled
from gpuclust.algorithms.kmeans.split_merge import Splits, merge, split
from gpuclust.backends.source import Source
from gpuclust.backends.steps.regrouping import cut_clusters, move_locally
from gpuclust.inputs.opening import open_data
from tests.emulator import emulation
from tests.helpers import assert_close, blobs, run_python

DIGITS = load_digits().data.astype(np.float32)


@pytest.fixture
def local(monkeypatch):
    """Search as for many clusters and rows, on data that is small enough for every back end."""
    monkeypatch.setattr(budget, "_LOCAL_VALUES", 0)
    monkeypatch.setattr(budget, "_CHEAP_WORK", 1e4)


@pytest.fixture(params=[(1, "float32"), (3, "float64"), (21, "float32"), (70, "float64")], ids=str)
def case(request, backend):
    (d, dtype), rng = request.param, np.random.default_rng(0)
    X, weights = blobs(400, d, 5, spread=4, dtype=dtype)[0], rng.integers(0, 4, 400) * 0.7 if d > 2 else None
    centers = np.vstack([X[:39] + 0.01, X[:1] + 99])
    labels = cdist(X, centers).argmin(axis=1).astype(np.int32)
    data = open_data(X, backend=backend, sample_weight=weights)
    return data, X.astype(float), data.weights_of(np.arange(400)), centers, labels


def test_local_moves_follow_hartigans_rule(case):
    data, X, w, centers, labels = case
    rng = np.random.default_rng(1)
    candidates = np.array([rng.permutation(40)[:19] for _ in range(40)], np.int32)
    masses = rng.choice([1, 3, 20, np.inf], 40)
    moved, sums, cost = data.run(move_locally, labels, candidates, centers, masses)
    squares, expected = cdist(X, centers, "sqeuclidean"), []
    for row, (own, *others) in enumerate(candidates[labels]):
        leaving = -1 if 2 * w[row] > masses[own] else squares[row, own] / (1 - w[row] / masses[own])
        expected.append(
            [own, *others][np.argmin([leaving, *squares[row, others] / (1 + w[row] / masses[others])])]
        )
    assert data.to_host(moved).tolist() == expected
    assert_close(sums.weight, np.bincount(expected, w, 40))
    assert_close(sums.total, (np.eye(40)[expected].T * w) @ X, 1e-12, 1e-10)
    assert_close(cost, w @ squares[np.arange(400), expected], 1e-5)


def test_cuts_follow_their_definition(case):
    data, X, w, centers, labels = case
    cuts = data.run(cut_clusters, labels, centers)
    for j, center in enumerate(centers):
        offsets, weights = X[(labels == j) & (w > 0)] - center, w[(labels == j) & (w > 0)]
        table = np.column_stack([offsets, np.ones(len(offsets))]) * weights[:, None]
        assert_close(cuts.whole[j], table.sum(axis=0), 1e-4, 1e-3)
        if len(offsets) < 2:
            continue
        farthest = offsets[np.square(offsets).sum(axis=1).argmax()]
        far, half = cdist(offsets, [0 * farthest, farthest]).argmin(axis=1) == 1, offsets @ farthest > 0
        assert_close(cuts.far[j], table[far].sum(axis=0), 1e-4, 1e-3)
        for _ in range(0 if half.all() else 2):
            means = [np.average(offsets[side], 0, weights[side]) for side in (~half, half)]
            half = cdist(offsets, means).argmin(axis=1) == 1
        assert half.all() or np.allclose(cuts.half[j], table[half].sum(axis=0), 1e-4, 1e-3)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_search_knows_its_sse_through_splits_and_merges(backend, metric):
    data = open_data(DIGITS[:300], backend=backend, metric=metric)
    clusters = Clusters.around(data, data.take(np.arange(12)))
    grown = split(data, clusters, Splits.of(data, clusters), np.arange(8))
    found = settled(data, merge(data, grown, 7), 5, 3)
    rows, labels = data.take(np.arange(300)), data.to_host(found.labels)
    assert found.weight.tolist() == np.bincount(labels, minlength=7).tolist()
    assert_close(found.sse, np.square(rows - found.centers[labels]).sum(), 1e-4)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_many_clusters_end_on_an_exact_assignment(backend, size, local, metric):
    X, k = DIGITS[: size(400, None), : size(24, None)], size(70, 200)
    model = KMeans(k, metric=metric, random_state=0).fit(X)
    distances = model.transform(X)
    assert np.array_equal(model.labels_, model.predict(X))
    assert len(set(model.labels_)) == k
    assert_close(model.inertia_, np.square(distances.min(axis=1), dtype=float).sum(), 1e-5)
    assert model.inertia_ < KMeans(k, metric=metric, refine=False, random_state=0).fit(X).inertia_


def test_many_clusters_beat_scikit_learns_restarts_and_effort_buys_more(local):
    peer = sklearn.cluster.KMeans(150, n_init=10, random_state=0).fit(DIGITS).inertia_
    low, usual, high = (
        np.array(
            [KMeans(150, effort=e, random_state=s, backend="numba").fit(DIGITS).inertia_ for s in range(20)]
        )
        for e in (0.2, 1, 4)
    )
    assert np.count_nonzero(usual < 0.985 * peer) >= 19
    assert np.count_nonzero((high < usual) & (usual < low)) >= 19


def test_many_clusters_meet_all_centres_only_once(local, monkeypatch):
    met, run = [], Source.run

    def count(data, step, *arguments):
        if step.__name__ in ("assign", "cluster_costs", "label_rows", "seed_plus_plus", "start_lloyd"):
            met.append(arguments[0].shape[-2])
        return run(data, step, *arguments)

    monkeypatch.setattr(Source, "run", count)
    KMeans(300, random_state=0, backend="numba").fit(DIGITS)
    assert [k for k in met if k > 64] == [300]


@pytest.mark.parametrize(("k", "n"), [(6, 8000), (6, 100_000), (100, 20_000), (100, 80_000)])
def test_every_group_gets_a_centre_however_small_and_far(k, n):
    kept = 0
    for seed in range(20):
        rng, d = np.random.default_rng(seed), [2, 8, 30, 64][seed % 4]
        middles = rng.normal(size=(k, d)) * 30 * k / d
        middles[-3:] *= 10
        y = np.append(rng.integers(k - 3, size=n), np.repeat([k - 3, k - 2, k - 1], [2, 5, 12]))
        X = (middles[y] + rng.normal(size=(len(y), d))).astype("f4")
        model = KMeans(k, random_state=seed).fit(X)
        labels, error = model.labels_, np.square(X - middles[y]).sum()
        kept += model.inertia_ < error and all(
            ((labels == labels[i]) == (y == y[i])).all() for i in (-1, -13, -18)
        )
    assert kept >= 19


def test_many_clusters_of_few_distinct_rows(backend, local):
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(66\)"):
        model = KMeans(70, random_state=0).fit(np.repeat(DIGITS[:66, :24], 3, axis=0))
    assert model.inertia_ == 0


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_weights_may_span_more_than_float32_holds(backend, local):
    rows = blobs(3000, 4, 70, seed=3)[0].astype(np.float32)
    fading = np.exp(-200 * cdist(rows, rows[:1]).ravel() / np.ptp(rows)) * (np.arange(3000) % 7 > 0)
    fitted = KMeans(70, init=rows[:70], refine=True, backend=backend).fit(rows, sample_weight=fading)
    assert np.array_equal(fitted.labels_, fitted.predict(rows))
    plain = KMeans(70, random_state=0, backend=backend).fit(rows)
    heavy = KMeans(70, random_state=0, backend=backend).fit(rows, sample_weight=np.r_[1e50, np.ones(2999)])
    assert -heavy.score(rows) < 1.5 * plain.inertia_


def test_as_many_clusters_as_rows(local):
    assert KMeans(200, random_state=0).fit(DIGITS[:200]).inertia_ == 0


def test_many_clusters_give_the_same_bits_on_any_threads_and_in_any_gpu_memory(local, monkeypatch):
    X = blobs(30_000, 40, 20, spread=6, dtype="float16")[0]
    model = KMeans(150, random_state=0, backend="numba")
    expected = model.fit(X).cluster_centers_
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert np.array_equal(model.fit(X).cluster_centers_, expected)
    found = []
    for seed, memory in enumerate([1 << 30, 400_000]):
        with emulation(seed=seed, memory=memory):
            data = open_data(X[:3000].astype("f4"), backend="cuda")
            clusters = settled(data, Clusters.around(data, data.take(np.arange(6))), 4, 1)
            found.append(np.column_stack([clusters.centers, Splits.of(data, clusters).side]))
    assert np.array_equal(*found)


def test_progress_names_each_phase_with_its_total(local, capsys):
    KMeans(100, verbose=True, random_state=0).fit(DIGITS)
    shown = capsys.readouterr().err
    assert all(f"k-means, {phase}" in shown for phase in ("seeding", "refining", "settling", "labelling"))
    assert "0/100" in shown


@pytest.mark.parametrize("effort", [0, -1, np.nan, "high", 1e9])
def test_bad_effort(effort):
    with pytest.raises(ValueError, match="effort"):
        KMeans(effort=effort).fit(DIGITS)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation"])
def test_single_rows_get_their_fitted_labels_even_on_ties(metric):
    X = np.random.default_rng(0).integers(1, 4, (300, 6)).astype("f4") / 10 + np.eye(6, dtype="f4")[0]
    model = KMeans(20, init=np.unique(X, axis=0)[::9][:20], metric=metric, max_iter=1, backend="numba").fit(X)
    near = (model.cluster_centers_[:, None] + model.cluster_centers_).reshape(-1, 6) / 2
    expected = model.predict(near)
    model.set_params(backend="auto")
    assert [model.predict([row])[0] for row in near] == expected.tolist()
    with pytest.raises(ValueError, match="NaN"):
        model.predict(X[:1] * np.nan)


def test_one_row_is_predicted_without_numba(tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(model := KMeans(30).fit(np.tile(DIGITS, (3, 1)))))
    code = f"import pickle, sys; model = pickle.load(open({str(tmp_path / 'model')!r}, 'rb'))\n"
    code += "print(model.backend_, *model.predict(model.cluster_centers_[7:8]), 'numba' in sys.modules)"
    assert run_python(code).split() == [model.backend_, "7", "False"]


def test_swaps_find_diffuse_directions_under_cosine():
    found = 0
    for seed in range(6):
        rng, truth = np.random.default_rng(seed), np.arange(1_200) % 12
        X = 5 * np.eye(12, 200)[truth] + rng.standard_normal((1_200, 200))
        model = KMeans(12, metric="cosine", init="random", n_init=1, random_state=seed).fit(X)
        found += len(set(model.cluster_centers_[:, :12].argmax(axis=0))) == 12
    assert found == 6
