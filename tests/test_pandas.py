"""pandas frames and series, and what their names are used for."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, fit_many, metrics, plot
from tests import test_inputs as inputs
from tests import test_metrics_hard_inputs as labelled
from tests.frames import FrameTests
from tests.helpers import assert_close, blobs
from tests.index_references import fuzzy_indices
from tests.test_fit_many import assert_like_separate_fits, ragged
from tests.test_gapped import assert_missing_cells_count
from tests.test_inputs import PIXELS, spoiled
from tests.test_metrics import assert_all_indices
from tests.test_metrics_fuzzy import all_fuzzy_indices, fuzzy_clustering
from tests.test_plot import assert_draws_rows_held_by, legend_texts, render

FRAME = pd.DataFrame(PIXELS, columns=["r", "g", "b"])
FORMS = {
    "plain": (lambda: pd.DataFrame(PIXELS.astype("f4")), "f4"),
    "mixed": (lambda: pd.DataFrame(PIXELS).astype({0: "Int64", 1: "float32", 2: object}), "f8"),
    "nullable": (lambda: pd.DataFrame(PIXELS).astype("Float32"), "f4"),
    "decimal": (lambda: pd.DataFrame(PIXELS.astype(object)).map(Decimal), "f8"),
}
BAD = {
    "NA": (spoiled(pd.NA), "row 7, column 2"),
    "NA in a frame": (
        pd.DataFrame(spoiled(pd.NA), columns=FRAME.columns).astype("Int64"),
        r"row 7, column 2 \('b'\)",
    ),
    "NA among objects": (pd.DataFrame(spoiled(pd.NA)), "row 7, column 2"),
    "text": (FRAME.assign(name="x"), "'name'"),
    "digits as text": (FRAME.assign(code="12"), "'code'"),
    "category": (FRAME.assign(kind=pd.Categorical(inputs.LABELS)), "'kind'"),
    "date": (FRAME.assign(when=pd.Timestamp("2020-01-01")), "'when'"),
    "column of vectors": (pd.Series(list(PIXELS)), "numpy.stack"),
    "no columns": (FRAME[[]], "0 feature"),
}
LABELS = {
    "categorical": pd.Series(labelled.named(*"abcd"), index=range(40, 0, -1), dtype="category"),
    "nullable": pd.Series(labelled.CODES, dtype="Int64"),
}


class TestFrames(FrameTests):
    library, forms, bad = pd, FORMS, BAD


@pytest.mark.parametrize("kind", LABELS)
def test_labels(kind):
    assert_all_indices(labelled.X, LABELS[kind], 1e-10, labelled.EXPECTED)


def test_a_missing_label_is_named():
    labels = pd.Series([*"ab" * 4, pd.NA, *"a" * 31], dtype="string")
    with pytest.raises(ValueError, match="missing value, first at row 8"):
        metrics.davies_bouldin_score(labelled.X, labels)


def test_memberships(backend):
    X, U, centers = fuzzy_clustering(60, 2, 3)
    assert all_fuzzy_indices(X, pd.DataFrame(U), centers, 2) == pytest.approx(fuzzy_indices(X, U, centers, 2))


def test_flame():
    frame = pd.DataFrame(blobs(60, 2, 2)[0], columns=["a", "b"])
    model = FLAME().fit(frame)
    assert np.array_equal(model.predict(frame), model.labels_)
    with pytest.raises(ValueError, match="'b'"):
        model.predict(frame[["b", "a"]])


@pytest.mark.filterwarnings("error")
def test_plots():
    assert_draws_rows_held_by(lambda X: pd.DataFrame(X, index=np.arange(len(X))[::-1], columns=["a", "b"]))


@pytest.mark.parametrize("estimator", [KMeans(3), FuzzyCMeans(3), BestK(k_range=[2, 3, 4]), FLAME()])
@pytest.mark.filterwarnings("ignore:The best k")
def test_columns_named_by_numbers_must_match_too(estimator):
    frame = pd.DataFrame(PIXELS, columns=[450, 550, 650])
    with pytest.raises(ValueError, match="column '650' where the fitted data has '550'"):
        estimator.fit(frame).predict(frame[[450, 650, 550]])


def test_columns_of_given_centres_must_match():
    with pytest.raises(ValueError, match="init has column 'b' where X has 'r'"):
        KMeans(3, init=FRAME[:3][["b", "g", "r"]]).fit(FRAME)


def test_members_are_strongest_first_and_can_be_named():
    frame = pd.DataFrame({"x": [0.0, 0.2, 2.0, 5.1, 10.0, 9.0]}, index=list("abcdef"))
    model = FuzzyCMeans(2, random_state=0).fit(frame)
    for threshold in (0.2, 0.5, 0.9):
        for column, rows in zip(model.memberships_.T, model.members(threshold), strict=True):
            assert rows.tolist() == [row for row in np.argsort(-column) if column[row] > threshold]
    assert [sorted(names) for names in model.members(0.8, names=frame.index)] == [list("abc"), list("ef")]
    with pytest.raises(ValueError, match="one entry a row"):
        model.members(names=["a"])


def test_the_result_is_a_table_in_which_names_stay_text():
    name = "<b>cost $ per $</b>\n"
    frame = pd.DataFrame({name: blobs(90, 1, 3, spread=0.1)[0][:, 0] * 100, "age": np.arange(90) / 90})
    found = BestK(k_range=range(1, 6), random_state=0)
    assert repr(found).startswith("BestK(") and "<table style" not in found._repr_html_()
    text, bundle = str(found.fit(frame)), found._repr_mimebundle_()
    assert "k = 3 for KMeans" in text and f"Column {name!r} holds 100.0%" in text
    assert [line.split()[0] for line in text.splitlines()[5:10]] == ["1", "2", "3*", "4", "5"]
    assert bundle == {"text/plain": text, "text/html": found._repr_html_()}
    assert "&lt;b&gt;cost $ per $" in bundle["text/html"] and "<b>cost" not in bundle["text/html"]
    assert bundle["text/html"].count("<tr>") == 6
    with pytest.raises(ValueError, match="same order"):
        found.predict(frame[["age", name]])
    assert "holds" not in str(make_pipeline(StandardScaler(), found).fit(frame)[-1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("k", [2, 20])
def test_users_text_stays_plain(k):
    X, y = blobs(100, 2, k)
    frame, labels = pd.DataFrame(X, columns=["cost $ per $", r"$\bad{$"]), [f"$^^{code}$" for code in y]
    model = FuzzyCMeans(k, m=1.2, random_state=0).fit(frame)
    drawn = [plot.clusters(frame, labels), plot.silhouette(frame, labels), plot.profiles(frame, labels)]
    drawn += [plot.memberships(frame, model), plot.clusters(frame, model, labels)]
    for figure in (item.figure for item in drawn):
        render(figure)  # either name is an error as mathematics
        texts = [text for text in figure.findobj(Text) if "$" in text.get_text()]
        assert texts
        assert not any(text.get_parse_math() for text in texts)


@pytest.mark.filterwarnings("error")
def test_profiles_are_standardised_and_coloured_by_membership():
    frame = pd.DataFrame(blobs(90, 5, 3, spread=3)[0], columns=["0 h", "1 h", "2 h", "4 h", "8 h"])
    model = FuzzyCMeans(3, metric="correlation", random_state=0).fit(frame)
    standard = frame.sub(frame.mean(axis=1), axis=0).div(frame.std(axis=1), axis=0).to_numpy()
    panels = plot.profiles(frame, model, min_membership=0.7).axes[:3]
    for code, (panel, members) in enumerate(zip(panels, model.members(0.7), strict=True)):
        lines = panel.collections[0]
        assert_close(np.array(lines.get_segments())[::-1, :, 1], standard[members], atol=1e-9)
        assert_close(np.asarray(lines.get_array())[::-1], model.memberships_[members, code])
        assert_close(panel.lines[0].get_ydata(), model.cluster_centers_[code])
        assert [tick.get_text() for tick in panel.get_xticklabels()] == list(frame.columns)
    ax = Figure().subplots()
    assert plot.profiles(frame, model, clusters=[0, 2], ax=ax) is ax
    assert legend_texts(ax) == ["0", "2"]


@pytest.mark.parametrize("refine", [False, True])
def test_fit_many_keeps_and_checks_the_columns(refine):
    frames = [pd.DataFrame(table, columns=list("abcde")) for table in ragged()]
    models = assert_like_separate_fits(KMeans(3, refine=refine, random_state=0), [*frames, ragged()[0]])
    assert models[2].feature_names_in_.tolist() == list("abcde")
    with pytest.raises(ValueError, match=r"Table 1: X has the columns \['e', 'd'"):
        fit_many(KMeans(3, refine=refine), [frames[0], frames[1].iloc[:, ::-1]])


def test_na_counts_as_a_missing_cell_and_errors_name_the_column():
    assert_missing_cells_count(lambda X: pd.DataFrame(X).astype("Int64"))
    assert_missing_cells_count(lambda X: pd.DataFrame(np.where(np.isnan(X), pd.NA, X)))
    assert_missing_cells_count(lambda X: np.where(np.isnan(X), pd.NA, X))
    frame = pd.DataFrame(blobs(60, 3, 2)[0], columns=list("abc"))
    with pytest.raises(ValueError, match=r"Column 2 \('c'\)"):
        KMeans(2, nan_policy="omit").fit(frame.assign(c=np.nan))
    with pytest.raises(ValueError, match="same order"):
        KMeans(2).partial_fit(frame).partial_fit(frame[list("bac")])
