"""Checks that hold for the frames of every library."""

import pytest

from gpuclust import KMeans
from tests.test_inputs import PIXELS


def assert_columns_must_match_at_predict(wrap):
    columns = dict(zip("rgb", PIXELS.T, strict=True))
    model = KMeans(3).fit(wrap(columns))
    with pytest.raises(ValueError, match="Column 1 is 'b', but was 'g'"):
        model.predict(wrap(columns)[["r", "b", "g"]])
    with pytest.raises(ValueError, match="alpha"):
        model.predict(wrap({"r": columns["r"], "g": columns["g"], "alpha": columns["b"]}))


def assert_sets_output(output, kind):
    frame = kind({"a": [0.0, 1, 8, 9], "b": [0.0, 1, 1, 0]})
    model = KMeans(2, random_state=0).set_output(transform=output)
    distances = model.fit_transform(frame)
    assert isinstance(distances, kind)
    assert list(distances.columns) == ["kmeans0", "kmeans1"]
    assert model.feature_names_in_.tolist() == ["a", "b"]
