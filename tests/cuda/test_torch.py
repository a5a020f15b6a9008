"""Real CUDA tensors."""

import numpy as np
import pytest

from gpuclust import KMeans
from tests.helpers import blobs

torch = pytest.importorskip("torch")
X = blobs(5000, 3, 4, spread=0.3, dtype="float32")[0]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_torch_tensors(cupy, dtype):
    tensor = torch.tensor(X.T, device="cuda", dtype=getattr(torch, dtype)).T.requires_grad_()
    found, expected = (KMeans(4, random_state=0, backend="cuda").fit(rows) for rows in (tensor, tensor.cpu()))
    assert np.array_equal(found.cluster_centers_, expected.cluster_centers_)
    assert np.array_equal(found.labels_.get(), expected.labels_)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_torch_tensor_on_a_side_stream_may_be_overwritten_after_the_call(cupy):
    rows = blobs(1_000_000, 16, 4, dtype="float32")[0]
    model = KMeans(1000, init=rows[:1000], max_iter=1, backend="cuda").fit(rows)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.tensor(rows, device="cuda")
        labels = model.predict(tensor)
        tensor.zero_()
    assert np.array_equal(labels.get(), model.labels_)
