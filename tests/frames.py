"""Tests that hold for the frames of every library."""

import pytest

from gpuclust import KMeans
from tests.test_inputs import CALLS, PIXELS, assert_gives_the_clean_arrays_bits, assert_reads_booleans


class FrameTests:
    """A subclass names its `library`, its `forms` of good frames and its `bad` ones."""

    def pytest_generate_tests(self, metafunc):
        for name, cases in [("form", self.forms), ("case", self.bad)]:
            if name in metafunc.fixturenames:
                metafunc.parametrize(name, cases)

    @pytest.mark.parametrize("metric", ["euclidean", "cosine"])
    def test_any_frame_gives_the_clean_arrays_bits(self, backend, form, metric):
        assert_gives_the_clean_arrays_bits(*self.forms[form], metric)

    def test_booleans(self, backend):
        assert_reads_booleans(self.library.DataFrame)

    @pytest.mark.parametrize("call", CALLS)
    def test_bad_frames_are_explained(self, case, call):
        X, message = self.bad[case]
        with pytest.raises(ValueError, match=message):
            CALLS[call](X)

    def test_columns_must_match_at_predict(self):
        wrap = self.library.DataFrame
        columns = dict(zip("rgb", PIXELS.T, strict=True))
        model = KMeans(3).fit(wrap(columns))
        with pytest.raises(ValueError, match="Column 1 is 'b', but was 'g'"):
            model.predict(wrap(columns)[["r", "b", "g"]])
        with pytest.raises(ValueError, match="alpha"):
            model.predict(wrap({"r": columns["r"], "g": columns["g"], "alpha": columns["b"]}))

    def test_set_output(self):
        output, kind = self.library.__name__, self.library.DataFrame
        frame = kind({"a": [0.0, 1, 8, 9], "b": [0.0, 1, 1, 0]})
        model = KMeans(2, random_state=0).set_output(transform=output)
        distances = model.fit_transform(frame)
        assert isinstance(distances, kind)
        assert list(distances.columns) == ["kmeans0", "kmeans1"]
        assert model.feature_names_in_.tolist() == ["a", "b"]
