"""Real cuDF frames."""

import pytest
from sklearn.metrics import adjusted_rand_score

from gpuclust import KMeans
from tests.helpers import blobs

cudf = pytest.importorskip("cudf")
X, LABELS = blobs(5000, 3, 4, spread=0.3, dtype="float32")


def test_cudf_frames(cupy):
    frame = cudf.DataFrame(dict(zip("abc", X.T, strict=True)))
    assert adjusted_rand_score(KMeans(4, random_state=0).fit(frame).labels_.get(), LABELS) == 1
    frame.iloc[7, 1] = None
    with pytest.raises(ValueError, match=r"row 7.*'b'"):
        KMeans(4).fit(frame)
