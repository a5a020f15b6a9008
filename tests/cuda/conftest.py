import pytest

from tests.emulator import cuda_backend


@pytest.fixture
def cuda():
    """Run on the GPU, or else under the emulator. The value says whether it is emulated."""
    with cuda_backend() as emulated:
        yield emulated
