"""The gap statistic of Tibshirani, Walther and Hastie (2001)."""

import numpy as np
from scipy.sparse import issparse

from gpuclust.algorithms.kmeans.solve import KMeansPlan, solve_kmeans
from gpuclust.algorithms.kmeans.warm_starts import warm_start
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.algorithms.selection.projection import projection_of, wrap_points
from gpuclust.backends.source import Source
from gpuclust.backends.space import ROW_METRICS
from gpuclust.backends.steps.centers import cluster_costs
from gpuclust.host.blas import serial_blas

REFERENCES = 10
"""Their mean adds only 5% to the standard error of the gap."""


class GapStatistic:
    """Compares a clustering's error with that of k-means on uniform rows in the data's principal box."""

    def __init__(self, data: Source, most_rows: int, streams: RandomStreams) -> None:
        self.data, self.streams = data, streams
        rows = data.small_sample(most_rows, streams.rng("rows")).astype(np.float64)
        self.on_sphere, self.unexplained = data.space.metric in ROW_METRICS, 0.0
        if issparse(rows):  # the box is that of the leading axes, and the other axes add noise of their size
            axes = projection_of(rows, streams.rng("axes"))
            rows, self.on_sphere = axes.apply(rows), False
            self.unexplained = axes.variance * max(1 - axes.shares.sum(), 0)
        self.n_rows, self.mean = len(rows), rows.mean(axis=0)
        with serial_blas():
            left, lengths, self.axes = np.linalg.svd(rows - self.mean, full_matrices=False)
        self.low, self.high = left.min(axis=0) * lengths, left.max(axis=0) * lengths
        self.solved: list[dict[int, np.ndarray]] = [{} for _ in range(REFERENCES)]

    def score(self, k: int, mean_error: float) -> tuple[float, float]:
        """Return the gap of `k` clusters with this SSE a row, in working values, and its standard error."""
        errors = np.array([self._reference_error(number, k) for number in range(REFERENCES)])
        if not errors.all():  # the box is a point, or has no more rows than clusters
            return (0.0, 0.0) if k == 1 else (np.nan, np.nan)
        with np.errstate(divide="ignore"):
            gap = np.log(errors).mean() - np.log(mean_error)
        return float(gap), float(np.log(errors).std() * np.sqrt(1 + 1 / REFERENCES))

    def _reference_error(self, number: int, k: int) -> float:
        streams, solved, plan = self.streams.child("reference", number), self.solved[number], KMeansPlan()
        rows = self._draw(streams.rng("rows"))  # the same rows at every k: drawing costs less than keeping
        if solved:
            plan = plan.for_trial(warm_start(rows, k, solved, streams.rng("warm start", k)))
        solved[k] = solve_kmeans(rows, k, plan, streams).centers
        return (
            float(
                rows.run(cluster_costs, solved[k][None]).cost.sum()
                + self.unexplained * max(rows.n_rows - k, 0)
            )
            / rows.n_rows
        )

    def _draw(self, rng: np.random.Generator) -> Source:
        points = rng.uniform(self.low, self.high, (self.n_rows, len(self.low)))
        if self.on_sphere:  # normalised rows lie on a sphere, so theirs must too
            with serial_blas():
                points = self.data.space.rows_to_working(points @ self.axes + self.mean)
        return wrap_points(self.data, points)
