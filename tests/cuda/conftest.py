import pytest

from gpuclust.backends.cuda import runtime


@pytest.fixture
def cupy(cuda):
    """Real CuPy, for what the emulator cannot show."""
    if cuda:
        pytest.skip("needs a GPU")
    return runtime.cupy()
