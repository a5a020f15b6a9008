"""Labels and data that break other libraries' indices."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpuclust import metrics
from gpuclust.backends import index_records
from tests.helpers import assert_close, blobs
from tests.index_references import hard_indices, silhouettes
from tests.test_metrics import assert_all_indices, index_function

X, CODES = blobs(40, 2, 4, spread=3)
EXPECTED = hard_indices(X, CODES)
COMPARING = [name for name in EXPECTED if name not in ("sse", "variance", "weighted_inertia")]


def named(*names):
    return [names[code] for code in CODES]


LABELS = {
    "gaps": named(-1, 7, 100, 3),
    "wide gaps": np.array(named(-(2**62), 7, 2**62, 3)),
    "close, but beyond int32": np.array(named(2**63, 2**63 + 1, 2**63 + 9, 2**63 + 2), np.uint64),
    "int8": np.array(named(-128, 127, 0, 1), np.int8),
    "big-endian and strided": np.repeat(CODES.astype(">i4"), 2)[::2],
    "floats": np.array(named(0.5, -0.5, 2, np.inf)),
    "strings": np.array(named("a", "b", "", "dd")),
    "mixed": named(1, "1", None, (1, 2)),
    "tuples": named((0, 0), (0, 1), (1, 0), (1, 1)),
    "dates": np.array(CODES, "datetime64[D]"),
    "column": CODES[:, None],
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_are_any_hashable_values(kind):
    assert_all_indices(X, LABELS[kind], 1e-10, EXPECTED)


def test_gaps_among_many_labels(backend):
    rows, codes = blobs(150, 2, 70, spread=3)
    labels = 5 * codes - 1
    assert_all_indices(
        rows, labels, 1e-10, hard_indices(rows[codes != 3], codes[codes != 3]), ignore_label=14
    )


def test_strings_can_be_ignored():
    expected = hard_indices(X[CODES != 2], CODES[CODES != 2])
    assert_all_indices(X, named("a", "b", "noise", "c"), 1e-10, expected, ignore_label="noise")


@pytest.mark.parametrize(
    "labels, message",
    [
        (CODES[1:], "one entry for each of the 40 rows"),
        (np.eye(4)[CODES], "one entry for each"),
        (None, "one entry for each"),
        (np.where(np.arange(40) == 7, np.nan, CODES), "NaN .* row 7"),
        (np.ma.masked_array(CODES, np.arange(40) == 9), "row 9"),
    ],
)
def test_faulty_labels_are_named(labels, message):
    with pytest.raises(ValueError, match=message):
        metrics.davies_bouldin_score(X, labels)


@pytest.mark.parametrize("name", COMPARING)
def test_an_index_needs_two_clusters_and_a_pair(backend, name):
    for labels, ignored in ((np.zeros(40), None), (np.arange(40), None), (CODES > 0, True), ([5] * 40, 5)):
        with pytest.raises(ValueError, match="at least two clusters"):
            index_function(name)(X, labels, ignore_label=ignored)


def test_the_sse_of_one_cluster_is_the_total(backend):
    assert_close(metrics.sse(X, np.zeros(40)), X.var(axis=0).sum() * 40)


@pytest.mark.parametrize(
    "function, option",
    [
        (metrics.davies_bouldin_score, {"scatter": "median"}),
        (metrics.silhouette_score, {"metric": "hamming"}),
        (metrics.silhouette_score, {"sample_size": 0.5}),
        (metrics.score_function, {"scale": "yes"}),
        (metrics.sse, {"ignore_label": [0, 1]}),
    ],
)
def test_faulty_options_are_named(function, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        function(X, CODES, **option)


def test_coincident_centres_score_worst(backend):
    rows, labels = [[-1, 0], [1, 0], [0, -2], [0, 2], [9, 9], [9, 8]], [0, 0, 1, 1, 2, 2]
    assert metrics.davies_bouldin_score(rows, labels) == np.inf
    assert metrics.cs_score(rows[:4], labels[:4]) == np.inf
    for function in (metrics.sv_score, metrics.i_score, metrics.calinski_harabasz_score):
        assert function(rows[:4], labels[:4]) == 0


def test_equal_rows_give_limits_and_never_nan(backend):
    labels = np.arange(12) % 2
    alike = {name: index_function(name)(np.full((12, 3), 0.1), labels) for name in EXPECTED}
    worst = {name for name, value in alike.items() if value == np.inf}
    assert worst == {"davies_bouldin_score", "davies_bouldin_rms", "cs_score", "cop_score"}
    assert all(value == 0 for name, value in alike.items() if name not in {*worst, "score_function"})
    two_points = np.outer(labels, [1, 2, 3])
    assert metrics.silhouette_score(two_points, labels) == 1
    assert (
        metrics.dunn_score(two_points, labels)
        == metrics.calinski_harabasz_score(two_points, labels)
        == np.inf
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unit, offset", [(1e-30, 0), (1e30, 0), (1, 1e6)])
def test_other_units_and_offsets(backend, dtype, unit, offset):
    assert_all_indices((X * unit + offset).astype(dtype), CODES, 2e-6)


@pytest.mark.parametrize("d", [1, 12])
def test_tight_clusters_very_far_apart(backend, d):
    rows, labels = blobs(60, d, 4)
    rows = (rows * 1e-3 + np.where(labels < 2, 0, 1e3)[:, None]).astype(np.float32)
    assert_all_indices(rows, labels, 2e-6)
    assert_close(metrics.silhouette_samples(rows, labels), silhouettes(rows.astype(float), labels), 0, 1e-6)


@pytest.mark.parametrize("dtype", ["u1", "f2", ">f8", "i8"])
def test_any_dtype_and_layout_on_disk(backend, tmp_path, dtype):
    rows = np.asfortranarray((X * 5 + 100).astype(dtype))
    np.save(tmp_path / "rows.npy", rows)
    assert_all_indices(np.load(tmp_path / "rows.npy", mmap_mode="r"), CODES, 2e-6, hard_indices(rows, CODES))


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_bits_do_not_depend_on_threads(backend, monkeypatch):
    def results(threads):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        rows, labels = blobs(300_000, 3, 3, spread=4, dtype=np.float32)
        linear = [f(rows, labels, backend=backend) for f in (metrics.i_score, metrics.sv_score)]
        return *linear, metrics.silhouette_samples(
            rows[:3000].astype(float), labels[:3000], backend=backend
        ).tobytes()

    assert results("1") == results("2")


def test_sums_over_many_float32_rows_stay_accurate(backend, size):
    rows, labels = blobs(size(3000, 600_000), 2, 3, dtype=np.float32)
    rows += 1000
    spokes = [
        np.linalg.norm(part - part.mean(axis=0), axis=1)
        for part in (rows[labels == j].astype(float) for j in range(3))
    ]
    assert_close(metrics.sse(rows, labels), sum((part**2).sum() for part in spokes), 1e-11)
    assert_close(metrics.variance(rows, labels, squared=False), sum(part.mean() for part in spokes), 1e-11)


def test_the_farthest_rows_survive_trimming(monkeypatch):
    monkeypatch.setattr(index_records, "_FEW_CANDIDATES", 0)
    distances, labels = np.random.default_rng(0).random(1000), np.arange(1000) % 3
    found = index_records.Outermost(np.array([5, 0, 9]), [])
    for part in np.split(np.arange(1000), 50):
        found = found.merge(index_records.Outermost(found.counts, [(labels[part], distances[part])]))
    assert sum(len(part[0]) for part in found.parts) < 100
    assert_close(found.winners()[1], np.r_[np.sort(distances[::3])[-5:], np.sort(distances[2::3])[-9:]])


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("function", [metrics.silhouette_score, metrics.cop_score])
def test_memory_is_linear_with_thousands_of_clusters(backend, function, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rows, labels = blobs(6000, 2, 3000)
    function(X, CODES, backend=backend)
    tracemalloc.start()
    value = function(rows, labels, backend=backend)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(value) and peak < 6000 * 3000 * 8 / 8


def test_silhouettes_of_more_pairs_than_32_bits_count():
    rows, labels = blobs(100_000, 2, 7, dtype=np.float32)
    found = metrics.silhouette_samples(rows, labels)
    for row in (0, 54_321, 99_999):
        sums, sizes = np.bincount(labels, cdist(rows[[row]], rows)[0]), np.bincount(labels)
        a, b = sums[labels[row]] / (sizes[labels[row]] - 1), np.delete(sums / sizes, labels[row]).min()
        assert_close(found[row], (b - a) / max(a, b), 0, 1e-6)
