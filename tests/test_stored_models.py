"""Models that were stored by any release open whole and predict the same."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import gpuclust
from gpuclust._estimator import FORMAT_VERSION
from tests.helpers import assert_close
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


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade gpuclust"):
        gpuclust.KMeans().__setstate__({"_format_version": FORMAT_VERSION + 1})
