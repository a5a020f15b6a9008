"""`fit_many` gives each table what a separate fit gives it."""

import pickle
import warnings

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from gpuclust import FLAME, FuzzyCMeans, KMeans, fit_many, many
from tests.emulator import emulation, stand_in, to_device, to_host
from tests.helpers import assert_close, blobs


def ragged(d=5, dtype="float64", sizes=(40, 300, 7, 131, 300)):
    rng = np.random.default_rng(d)
    return [(rng.standard_normal((n, d)) + 2.5 * rng.integers(3, size=(n, 1))).astype(dtype) for n in sizes]


def assert_same_model(found, expected, rtol=1e-7):
    assert vars(found).keys() == vars(expected).keys()
    for name, value in vars(expected).items():
        if name in ("center_history_", "n_iter_") and expected.n_init == 3:
            continue  # starts that reach the same clusters are a near-tie
        ours = getattr(found, name)
        assert (type(ours), getattr(ours, "dtype", None)) == (type(value), getattr(value, "dtype", None)), (
            name
        )
        if np.asarray(value).dtype.kind == "f":
            assert_close(ours, value, rtol, rtol * np.abs(value).max())
        else:
            assert np.array_equal(ours, value), name


def assert_like_separate_fits(estimator, tables, rtol=1e-7):
    models = fit_many(estimator, tables)
    for model, table in zip(models, tables, strict=True):
        assert_same_model(model, clone(estimator).fit(table), rtol)
    return models


def first_rows(X, k, random_state):
    return X[:k]


START = np.linspace(0, 5, 20).reshape(4, 5) + np.eye(4, 5)
ESTIMATORS = {
    "default": KMeans(4),
    "plain": KMeans(4, refine=False),
    "one cluster": KMeans(1, refine=False),
    "random starts": KMeans(4, init="random", n_init=3, refine=False, objective="variance"),
    "given centres": KMeans(4, init=START, max_iter=3, tol=0),
    "ward": KMeans(4, init="ward", refine=False),
    "a function": KMeans(4, init=first_rows, n_init=1),
    "cosine": KMeans(4, metric="cosine", refine=False),
    "correlation": KMeans(4, metric="correlation"),
    "sampled": KMeans(4, max_samples=50, refine=False),
    "size limits": KMeans(4, size_max=76, refine=False),
    "fuzzy": FuzzyCMeans(3),
    "fuzzy, given m": FuzzyCMeans(3, m=1.4, init="k-means++", n_init=2, keep_memberships=False),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_ragged_tables(backend, name):
    assert_like_separate_fits(clone(ESTIMATORS[name]).set_params(random_state=0), ragged())


@pytest.mark.parametrize(
    ("d", "k", "estimator"),
    [
        (1, 3, KMeans(refine=False)),
        (40, 5, KMeans(refine=False)),
        (60, 100, KMeans(refine=False)),  # the sums do not fit a block's shared memory
        (40, 70, FuzzyCMeans(m=1.1, init="random", max_iter=3)),  # more centres than a tile holds
    ],
)
def test_other_shapes_in_float32(backend, d, k, estimator):
    estimator = clone(estimator).set_params(n_clusters=k, random_state=1)
    assert_like_separate_fits(estimator, ragged(d, "float32", (530, 140)), rtol=1e-3)


@pytest.mark.parametrize("refine", [False, True])
def test_a_3d_array_one_table_and_none(backend, refine):
    estimator, tables = KMeans(3, refine=refine, random_state=0), np.stack(ragged(sizes=(50, 50, 50)))
    assert_like_separate_fits(estimator, tables)
    assert_like_separate_fits(estimator, tables[:1])
    assert fit_many(estimator, []) == []
    assert not hasattr(estimator, "labels_")


def awkward_tables():
    X = ragged(sizes=(120,))[0]
    beside_ones = np.vstack([X * 1e-25, np.ones(5)]).astype("float32")
    gapped = np.where(np.arange(600).reshape(120, 5) % 13, X, np.nan)
    kinds = X, X + 1e9, X * 1e-200, X * 1e200, X.astype("float32"), beside_ones, (X * 9 + 50).astype("uint8")
    return [*kinds, np.asfortranarray(X), X.tolist(), csr_array(X), gapped, X[np.arange(120) % 3], X[::-1]]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("refine", [False, True])
def test_each_table_keeps_its_own_units_type_and_faults(backend, refine):
    estimator, tables = KMeans(4, refine=refine, nan_policy="omit", random_state=0), awkward_tables()
    for model, table in zip(fit_many(estimator, tables), tables, strict=True):
        alone = clone(estimator).fit(table)
        # With three distinct rows, rounding decides which of two equal centres gets its rows.
        assert_close(model.cluster_centers_[model.labels_], alone.cluster_centers_[alone.labels_], 1e-5)
        assert model.cluster_centers_.dtype == alone.cluster_centers_.dtype
        assert_close(model.cluster_centers_, alone.cluster_centers_, 1e-5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["default", "plain", "fuzzy"])
def test_no_bit_depends_on_the_other_tables(backend, name):
    estimator, tables = clone(ESTIMATORS[name]).set_params(random_state=0), ragged(dtype="float32")
    others = [tables[1] * 1e30, *ragged(dtype="float32", sizes=(1500, 9))]
    found, expected = fit_many(estimator, [*others, tables[3]])[-1], fit_many(estimator, [tables[3]])[0]
    assert_same_model(found, expected, rtol=0)


@pytest.mark.parametrize("name", ["default", "plain", "fuzzy"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda X: np.where(X[5, 2] == X, np.nan, X), "NaN, first at row 5, column 2"),
        (lambda X: X[:2], "n_samples=2 should be >= n_clusters"),
        (lambda X: X[:, :4], "4 features, but table 0 has 5"),
        (lambda X: X[0], "2D|2-D"),
    ],
)
def test_an_error_names_the_table(name, spoil, message):
    tables = ragged()
    tables[3] = spoil(tables[3])
    with pytest.raises(ValueError, match=f"(?s)^Table 3: .*({message})"):
        fit_many(ESTIMATORS[name], tables)
    assert len(fit_many(KMeans(2), tables[:3])) == 3


def test_arguments_are_checked_first():
    with pytest.raises(TypeError, match="KMeans or a FuzzyCMeans; got FLAME"):
        fit_many(FLAME(), ragged())
    with pytest.raises(ValueError, match=r"^n_clusters"):
        fit_many(KMeans(0), ragged())
    with pytest.raises(ValueError, match=r"got shape \(40, 5\).*\[X\]"):
        fit_many(KMeans(2), ragged()[0])


@pytest.mark.parametrize("refine", [False, True])
def test_too_few_distinct_rows_warn_as_in_one_fit(refine):
    with pytest.warns(ConvergenceWarning, match="distinct clusters") as caught:
        fit_many(KMeans(3, refine=refine), [*ragged(), np.ones((9, 5))])
    assert len(caught) == 1


@pytest.mark.parametrize("refine", [False, True])
@pytest.mark.parametrize("small_rows", [0, 200, 1000])
def test_seeds_mean_what_they_do_in_a_loop(monkeypatch, refine, small_rows):
    monkeypatch.setattr(many, "_SMALL_ROWS", small_rows)
    for seed in (None, np.random.RandomState(3), np.random.default_rng(3)):
        estimator = KMeans(6, refine=refine, random_state=seed, backend="numpy")
        np.random.seed(0)  # noqa: NPY002
        models = fit_many(estimator, ragged())
        np.random.seed(0)  # noqa: NPY002
        for model, table in zip(models, ragged(), strict=True):
            assert np.array_equal(model.labels_, clone(estimator).fit(table).labels_)
            assert type(model.random_state) is type(seed)


@pytest.mark.parametrize("name", ["default", "plain", "fuzzy"])
def test_the_models_are_ordinary_ones(name, capsys):
    tables = ragged(sizes=(200, 90))
    with warnings.catch_warnings(action="ignore"):
        model = fit_many(clone(ESTIMATORS[name]).set_params(verbose=True), tables)[1]
    assert "2/2" in capsys.readouterr().err
    assert model.get_params() == ESTIMATORS[name].get_params() | {"verbose": True}
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(tables[1]), model.labels_)
    assert len(model.partial_fit(tables[0]).labels_) == 200


def test_a_subclass_with_its_own_fit_gets_it_called():
    class Shifted(KMeans):
        def fit(self, X, y=None, sample_weight=None):
            return super().fit(X + 100)

    assert_like_separate_fits(Shifted(2, random_state=0), ragged())


@pytest.mark.parametrize("estimator", [KMeans(3, refine=False), KMeans(3), FuzzyCMeans(3)], ids=str)
def test_launches_and_waits_do_not_grow_with_the_tables(estimator):
    def traffic(count):
        tables = [blobs(60, 3, 3, seed=seed, dtype="float32")[0] for seed in range(3)] * count
        with emulation() as machine:
            fit_many(clone(estimator).set_params(random_state=0, backend="cuda"), tables)
        return [machine.counts[name] for name in ("launches", "routines", "waits", "uploads")]

    assert traffic(12) == traffic(1)


@pytest.mark.parametrize("name", ["default", "plain", "fuzzy"])
def test_tables_on_a_gpu_get_their_results_there(name):
    estimator, tables = clone(ESTIMATORS[name]).set_params(random_state=0), np.stack(ragged(sizes=(90, 90)))
    with emulation() as machine:
        with stand_in.cuda.Device(1):
            on_device = to_device(tables)
        models = fit_many(estimator, on_device)
        assert {device for _, device, _ in machine.launched} == {1}
        for model, table in zip(models, tables, strict=True):
            assert (model.backend_, model.labels_.device.id) == ("cuda", 1)
            assert np.array_equal(to_host(model.labels_), clone(estimator).fit(table).labels_)
