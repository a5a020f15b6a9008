"""Models that were stored by any release open whole and predict the same."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import gpuclust
from gpuclust._stored import ATTRIBUTES, FORMAT_VERSION, RECORDS
from tests.helpers import assert_close, blobs
from tests.stored.write import behaviour

FOLDER = Path(__file__).parent / "stored"
STORED = sorted(FOLDER.glob("format*/*.pickle"))


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("gpuclust"):
            assert name in gpuclust.__all__
            assert "._" not in module
        else:
            assert module.split(".")[0] in ("builtins", "numpy", "scipy")
        return super().find_class(module, name)


def test_the_current_format_is_stored_for_every_estimator():
    kinds = {
        type(pickle.loads(path.read_bytes())) for path in FOLDER.glob(f"format{FORMAT_VERSION}/*.pickle")
    }
    assert kinds == {gpuclust.KMeans, gpuclust.FuzzyCMeans, gpuclust.FLAME, gpuclust.BestK}


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_model_behaves_as_it_did(backend, path):
    model, expected = (
        PublicOnly(io.BytesIO(path.read_bytes())).load(),
        dict(np.load(path.with_suffix(".npz"))),
    )
    X = expected.pop("X")
    found = behaviour(model, X)
    for name, value in expected.items():
        assert_close(found[name], value, 1e-6, 1e-7)
    again = PublicOnly(io.BytesIO(pickle.dumps(model.fit(X)))).load()
    assert np.array_equal(again.predict(X), model.predict(X))


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_old_and_new_models_hold_what_the_schema_lists(path):
    def layout(model):
        state = model.__getstate__()
        names = state.keys() - model.get_params().keys() - {"_format_version"}
        for name in names & RECORDS.keys():
            assert state[name] is None or set(state[name]) == set(RECORDS[name][1].split())
        return names

    model = pickle.loads(path.read_bytes())
    refitted = clone(model).fit(np.load(path.with_suffix(".npz"))["X"])
    assert layout(model) == layout(refitted)
    assert layout(model) == set(ATTRIBUTES[type(model).__name__].split())


def test_a_fuzzy_model_with_large_centres_stores_only_the_ends_of_their_path():
    X = blobs(200, 300, 20)[0]
    start = gpuclust.KMeans(20, random_state=0).fit(X).cluster_centers_
    model = gpuclust.FuzzyCMeans(20, m=1.05, init=start, max_iter=30, tol=0).fit(X)
    assert_close(model.center_history_, [start, model.cluster_centers_])
    assert len(model.objective_history_) == 30
    assert len(pickle.dumps(model)) < 6 * model.cluster_centers_.nbytes


@pytest.mark.parametrize("path", sorted(FOLDER.glob("format*/best_k*.pickle")), ids=lambda path: path.stem)
def test_a_stored_search_prints_and_plots_its_own_scores(path):
    search = pickle.loads(path.read_bytes())
    assert "k = 3 for" in str(search) and f"{search.scores_['vote'].max():#.4g}*" in str(search)
    assert search._repr_html_().count("<tr>") == 5
    assert len(gpuclust.plot.best_k(search).axes) == len(search.scores_) - 1


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade gpuclust"):
        gpuclust.KMeans().__setstate__({"_format_version": FORMAT_VERSION + 1})
