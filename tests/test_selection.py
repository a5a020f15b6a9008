"""BestK: the sweep, the block search, and the estimators that it can drive."""

import pickle
import pickletools

import numpy as np
import pytest
from scipy.stats import linregress
from sklearn import cluster
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import minmax_scale

from gpuclust import BestK, FuzzyCMeans, KMeans, datasets, metrics
from gpuclust.algorithms.indices.partitions import Need
from gpuclust.algorithms.selection import rows, search
from gpuclust.backends.source import Source
from tests.families import B3, gaussians, separate_centers
from tests.helpers import assert_close, assert_passes_estimator_checks, blobs
from tests.index_references import dbcv, fuzzy_indices, hard_indices

SQUARES = datasets.make_squares(300, random_state=0)[0]
HARD = [name for name, index in metrics.INDICES.items() if Need.MEMBERSHIPS not in index.needs]


def best_row(fitted):
    at = fitted.scores_["k"].tolist().index(fitted.best_k_)
    return {name: column[at] for name, column in fitted.scores_.items()}


def by_search_name(reference):
    return {name.removesuffix("_score"): value for name, value in reference.items()}


def test_the_thesis_table(backend, size):
    X, _ = datasets.make_squares(size(400, 1000), random_state=0)
    estimator = KMeans(init="random", n_init=size(4, 30), refine=False, objective="weighted_inertia")
    ks = size(range(2, 7), range(2, 16))
    found = BestK(
        estimator, k_range=ks, index="davies_bouldin", indices=["score_function"], random_state=0
    ).fit(X)
    assert found.best_k_ == 5 and found.scores_["k"].tolist() == list(ks)
    table_12 = np.array(
        [
            [2, 3, 4, 5, 6, 13, 15],
            [1.19698, 0.78869, 0.68574, 0.60107, 0.81588, 0.93624, 0.93534],
            [0.45168, 0.45368, 0.43057, 0.43054, 0.40607, 0.30607, 0.28673],
        ]
    )[:, : size(5, 7)]
    at = table_12[0].astype(int) - 2
    assert_close(found.scores_["davies_bouldin"][at], table_12[1], 0, 0.1)
    assert_close(found.scores_["score_function"][at], table_12[2], 0, 0.015)
    assert_close(best_row(found)["objective"], found.best_estimator_.objective_, 1e-3)


def test_the_default_search_records_the_winners_own_indices(backend, size):
    X = SQUARES[: size(80, 300)]
    found = BestK(indices=HARD, random_state=0).fit(X)
    assert (found.best_k_, found.has_structure_, found.backend_) == (5, True, backend)
    expected = by_search_name(hard_indices(X, found.labels_)) | {"dbcv": dbcv(X, found.labels_)}
    expected["davies_bouldin"] = expected.pop("davies_bouldin_rms")
    assert {name: best_row(found)[name] for name in HARD} == pytest.approx(expected, rel=1e-9)
    assert np.array_equal(found.predict(X), found.labels_)
    assert set(found.suggestions_) == {*HARD, "neighbor_agreement", "vote", "elbow", "ward", "rule_of_thumb"}
    assert np.column_stack(list(found.scores_.values())).shape == (14, len(HARD) + 4)
    assert (np.diff(found.best_estimator_.cluster_centers_[:, 0]) >= 0).all()
    assert found.best_estimator_.get_params()["init"] == "k-means++"


def test_traditional_picks():
    picks = BestK(k_range=range(1, 16), indices="r_squared", random_state=0).fit(SQUARES).suggestions_
    assert (picks["elbow"], picks["r_squared"], picks["ward"], picks["rule_of_thumb"]) == (5, 5, 5, 12)


def test_the_block_search_passes_a_local_optimum():
    grid = np.indices((7, 7)).reshape(2, -1).T * 7.0
    X = np.repeat(grid, 130, axis=0) + np.random.default_rng(0).normal(size=(49 * 130, 2))
    found = BestK(random_state=0).fit(X)
    tried = found.scores_["k"].tolist()
    assert found.best_k_ == 49 and 56 < tried[-1] < 100 and len(tried) < 35
    assert {47, 48, 50, 51} < set(tried)


def test_the_vote_is_the_cohesion_plus_the_weighted_compactness():
    ks = np.array([2, 3, 4, 5, 6, 8])
    scores = {
        "k": ks,
        "davies_bouldin": np.array([0.5, 0.5, np.nan, 0.5, 1.5, 1.5]),
        "silhouette": np.array([0.8, 0.7, np.nan, 0.8, 0.3, 0.3]),
        "calinski_harabasz": np.array([200, 190, np.nan, 185, 130, 100]),
        "neighbor_agreement": np.array([0.5, 0.6, np.nan, 0.8, 0.7, -0.1]),
    }
    tail = [1, 3, 4, 5]
    slope = linregress(np.log(ks[tail]), np.log(scores["calinski_harabasz"][tail])).slope
    ratio = minmax_scale(np.delete(scores["calinski_harabasz"] / ks**slope, 2))
    total = np.array([2, 1.8, 2, 0, 0]) + ratio
    lead = [0, 0, total[2] - total[3], (total[3] - total[4]) / 2, 0]
    cohesion = np.array([0.4, 0.42, 0.64, 0.21, 0]) / 0.64
    assert_close(np.delete(search.vote(scores), 2), cohesion + 0.8**3 * (total + lead), atol=1e-12)
    assert search.pick(scores, "vote") == 5


@pytest.mark.parametrize("peak", [2, 16, 37, 100, 333, 700, 2500])
def test_the_block_search_finds_any_peak_in_few_steps(peak):
    tried = []

    def table():
        return {"k": np.sort(tried), "silhouette": -np.abs(np.log(np.sort(tried) / peak))}

    for k in search.block_search(
        700, 20_000, "silhouette", table, lambda s: search.is_improving(s, "silhouette")
    ):
        tried.append(k)
    assert search.pick(table(), "silhouette") == peak and len(tried) == len(set(tried)) < (
        50 if peak <= 700 else 60
    )
    assert max(tried) <= max(700, 2 * peak)


@pytest.mark.parametrize("estimator", [KMeans(), FuzzyCMeans(), cluster.KMeans(n_init=3)])
def test_large_data_is_searched_on_a_sample(backend, size, estimator):
    X = datasets.make_squares(size(300, 3000), random_state=0)[0]
    found = BestK(estimator, k_range=size([4, 5, 6], None), max_samples=150, random_state=0).fit(X)
    assert (found.best_k_, found.n_samples_searched_, len(found.labels_)) == (5, 150, len(X))
    assert np.array_equal(found.predict(X), found.labels_) and "Scores are of 150 of the" in str(found)


@pytest.mark.parametrize("estimator", [KMeans(), cluster.AgglomerativeClustering()])
def test_only_the_votes_silhouette_is_sampled(monkeypatch, estimator):
    monkeypatch.setattr(rows, "PAIR_ROWS", 150)
    voted, asked = (
        BestK(estimator, k_range=[4, 5, 6], indices=more, random_state=0).fit(SQUARES)
        for more in (None, ["silhouette"])
    )
    exact = metrics.silhouette_score(SQUARES, asked.labels_)
    assert_close(best_row(asked)["silhouette"], exact)
    assert 1e-6 < abs(best_row(voted)["silhouette"] - exact) < 0.05


def test_rows_are_checked_once_and_indices_share_a_pass(backend, monkeypatch):
    X, calls, run = SQUARES[:60], [], Source.run
    monkeypatch.setattr(
        Source, "run", lambda data, step, *args: calls.append(step.__name__) or run(data, step, *args)
    )
    BestK(k_range=[4, 5, 6], indices=["dunn", "cs", "cop", "sv"], random_state=0).fit(X)
    assert [calls.count(step) for step in ("scan", "label_sums", "pair_summary")] == [1, 3, 3]


def test_a_fuzzy_search_records_fuzzy_indices(backend, size):
    X, names = (
        datasets.make_unbalanced(size(80, 300), ratio=2, random_state=0)[0],
        [name for name in metrics.INDICES if name not in HARD],
    )
    found = BestK(FuzzyCMeans(), k_range=range(4, 7), index="xie_beni", indices=names, random_state=0).fit(X)
    model = found.best_estimator_
    assert (found.best_k_, model.m_) == (5, 2)
    expected = by_search_name(fuzzy_indices(X, model.memberships_, model.cluster_centers_, 2))
    assert {name: best_row(found)[name] for name in names} == pytest.approx(expected, rel=1e-9)
    assert_close(best_row(found)["objective"], model.objective_)
    assert_close(found.predict_proba(X), model.memberships_)


def test_a_fuzzy_search_uses_one_m_that_keeps_the_winner_apart():
    X = blobs(200, 60, 6, spread=9)[0]
    found = BestK(FuzzyCMeans(), k_range=range(4, 9), indices=["partition_coefficient"], random_state=0).fit(
        X
    )
    m = found.best_estimator_.m_
    assert found.best_k_ == 6 and m < 2
    again = clone(found).set_params(estimator__m=m).fit(X)
    assert again.scores_["objective"].tolist() == found.scores_["objective"].tolist()


@pytest.mark.parametrize("estimator", [cluster.AgglomerativeClustering(), cluster.MiniBatchKMeans(n_init=3)])
def test_a_scikit_learn_clusterer(estimator):
    found = BestK(estimator, k_range=range(3, 8), random_state=0).fit(SQUARES)
    assert found.best_k_ == 5 and not hasattr(estimator, "labels_")
    assert hasattr(found, "predict") == hasattr(estimator, "predict")
    assert_close(best_row(found)["silhouette"], metrics.silhouette_score(SQUARES, found.labels_))


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
def test_the_indices_follow_the_metric(backend, metric):
    X = blobs(90, 6, 4, spread=0.5)[0] * np.geomspace(0.01, 100, 90)[:, None]
    found = BestK(KMeans(metric=metric), k_range=range(3, 6), random_state=0).fit(X)
    assert (found.best_k_, found.has_structure_) == (4, True)
    assert_close(best_row(found)["silhouette"], metrics.silhouette_score(X, found.labels_, metric=metric))


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_units_change_nothing(unit):
    plain, scaled = (BestK(random_state=0).fit((SQUARES * u).astype(np.float32)) for u in (1, unit))
    assert np.array_equal(plain.labels_, scaled.labels_) and scaled.has_structure_


@pytest.mark.parametrize("index", ["vote", "davies_bouldin", "dunn", "rmsstd"])
def test_an_undefined_k_is_never_chosen(index):
    found = BestK(k_range=[12, 1, 2, 3, 4, 3], index=index, random_state=0).fit(
        blobs(12, 2, 3, spread=0.1)[0]
    )
    assert found.best_k_ == 3 and found.scores_["k"].tolist() == [1, 2, 3, 4, 12]
    assert np.isnan(found.scores_[index]).tolist() == [True, False, False, False, True]


@pytest.mark.parametrize("estimator", [KMeans(), FuzzyCMeans()])
@pytest.mark.parametrize("distinct", [1, 4])
def test_few_distinct_rows(estimator, distinct):
    X = np.tile(SQUARES[:distinct], (25, 1))
    with pytest.warns(ConvergenceWarning, match=f"From k={distinct + 1} on"):
        found = BestK(estimator, random_state=0).fit(X)
    assert found.best_k_ == len(set(found.labels_)) == distinct and found.has_structure_ == (distinct > 1)
    assert not np.isnan(list(found.scores_.values())).any() and f"k = {distinct}" in str(found)


def test_a_single_index_goes_on_only_where_there_are_groups():
    rng = np.random.default_rng(0)
    blobs_25 = gaussians(rng, 20, separate_centers(rng, 25, 8, gap=12))
    assert BestK(index="silhouette", random_state=0).fit(blobs_25).best_k_ == 25
    with pytest.warns(UserWarning, match="upper limit"):
        found = BestK(index="calinski_harabasz", random_state=0).fit(rng.normal(size=(800, 1)))
    assert found.scores_["k"][-1] == 20


def test_near_copies_do_not_draw_the_search_past_clear_clusters():
    rng = np.random.default_rng(0)
    X = gaussians(rng, 12, gaussians(rng, 60, B3), 0.001)
    assert BestK(random_state=0).fit(X).best_k_ == 3


def test_the_upper_limit_is_warned_of():
    with pytest.warns(UserWarning, match="upper limit"):
        assert BestK(k_range=range(2, 6), random_state=0).fit(SQUARES).best_k_ == 5


@pytest.mark.parametrize(
    "options, message",
    [
        ({"k_range": 5}, "k_range"),
        ({"k_range": []}, "k_range"),
        ({"k_range": [1]}, "k_range"),
        ({"k_range": [0, 2]}, "k_range"),
        ({"k_range": [2.5]}, "k_range"),
        ({"k_range": range(2, 10**15)}, "k_range"),
        ({"index": "silhouette_score"}, "index must"),
        ({"indices": ["vote"]}, "indices must"),
        ({"index": "xie_beni"}, "FuzzyCMeans"),
        ({"max_samples": 10, "k_range": [20]}, "max_samples"),
        ({"backend": "tpu"}, "backend"),
        ({"estimator": cluster.DBSCAN()}, "n_clusters"),
        ({"estimator": KMeans}, "n_clusters"),
        ({"estimator": KMeans(init=SQUARES[:8])}, "init"),
        ({"estimator": KMeans(tol=-1)}, "tol"),
        ({"estimator": cluster.AgglomerativeClustering(metric="precomputed")}, "metric"),
    ],
)
def test_faulty_parameters_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        BestK(**options).fit(SQUARES)


def test_one_seed_gives_identical_bits_on_any_threads(monkeypatch):
    def scores(threads):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        found = BestK(KMeans(random_state=3)).fit(datasets.make_overlapping(5000, random_state=0)[0])
        return np.array(list(found.scores_.values())).tobytes(), found.labels_.tobytes()

    assert scores("1") == scores("2")


def test_a_pickle_names_public_classes_only():
    found = BestK(FuzzyCMeans(), k_range=[4, 5, 6], random_state=0).fit(SQUARES)
    stored = pickle.dumps(found, protocol=2)
    classes = {arg for op, arg, _ in pickletools.genops(stored) if op.name == "GLOBAL" and "gpuclust" in arg}
    assert classes == {"gpuclust.selection BestK", "gpuclust.fuzzy FuzzyCMeans"}
    assert str(pickle.loads(stored)) == str(found)


def test_verbose_shows_a_bar(capsys):
    BestK(k_range=[4, 5, 6], verbose=True).fit(SQUARES)
    assert "3/3" in capsys.readouterr().err


def test_estimator_checks():
    assert_passes_estimator_checks(BestK(k_range=[2, 3, 4]))


def test_the_sample_gets_a_row_of_a_far_group_that_it_missed():
    sizes = [70_000, 70_000, 70_000, 2]
    X = gaussians(np.random.default_rng(0), sizes, [[0, 0], [20, 0], [0, 20], [900, 900]])
    found = BestK(random_state=0).fit(X)
    assert (found.best_k_, found.n_samples_searched_) == (4, 20_000)
    assert sorted(np.bincount(found.labels_)) == sorted(sizes)


def test_a_fuzzy_search_of_noise_says_that_there_are_no_clusters():
    with pytest.warns(ConvergenceWarning, match="no clusters") as caught:
        found = BestK(FuzzyCMeans(), random_state=0).fit(np.random.default_rng(0).normal(size=(500, 12)))
    assert len(caught) == 1 and not found.has_structure_
    assert_close(found.best_estimator_.memberships_, 1 / found.best_k_)
