"""A step of fuzzy c-means on a GPU: the host code of ``fuzzy.cu``."""

from gpuclust.backends.cuda.passes import Pass
from gpuclust.backends.cuda.runtime import FLOATS, DeviceArray, Kernel
from gpuclust.backends.cuda.shapes import POINTS, THREADS, TILES
from gpuclust.backends.cuda.source import Block, DeviceSource

FUZZY_STEP_POINTS = Kernel("fuzzy.cu", "fuzzy_step_points", FLOATS, POINTS, (True, False))
FUZZY_STEP_TILES = Kernel("fuzzy.cu", "fuzzy_step_tiles", FLOATS, TILES, (True, False))


class FuzzyPass(Pass):
    """Per cluster: Σ w u^m (x − v), then Σ w u^m. Last of all comes J."""

    sweeps, has_objective = 4, True

    def __init__(self, data: DeviceSource, starts: int, k: int, m: float) -> None:
        super().__init__(data, starts, k, k * (data.n_features + 1) + 1)
        self.m = float(m)

    def add(self, block: Block, batch: DeviceArray, status: DeviceArray | None) -> None:
        kernel = FUZZY_STEP_TILES if self.shape.code in TILES else FUZZY_STEP_POINTS
        arguments = self._arguments(block, block.rows, status) | {"batch": batch, "m": self.m}
        kernel[self.dtype, self.shape.code, self.m == 2](self._grid(block), THREADS, **arguments)
