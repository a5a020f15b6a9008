"""Fuzzy c-means: restarts, and a fuzzifier that does not collapse the centres."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from gpuclust._progress import Tick, silent
from gpuclust.algorithms.fuzzy.noise import is_round, noise_floor
from gpuclust.algorithms.kmeans.lloyd import lloyd
from gpuclust.algorithms.kmeans.sampling import search_sample
from gpuclust.algorithms.kmeans.seeding import Method, starting_centers
from gpuclust.algorithms.kmeans.solve import PATH_VALUES, KMeansPlan, Solution, solve_kmeans
from gpuclust.algorithms.random_streams import RandomStreams
from gpuclust.algorithms.selection.rows import SearchRows, enough_rows
from gpuclust.backends.source import Source
from gpuclust.backends.steps.fuzzy import fuzzy_sums
from gpuclust.backends.steps.runs import Status, Stopping, start_fuzzy, starts_per_batch, total_variance
from gpuclust.host.distances import CenterGaps

COLLAPSED = 0.25
"""Centres have collapsed when their gap is less than this share of that between k-means centres."""
LEAST_AUTO_M = 1.01
TESTABLE_ROWS_A_CLUSTER = 10
"""With fewer, finding no valleys says little, and only a collapse shows that there are no clusters."""
REFERENCE_STEPS = 12
"""Lloyd steps that turn a start into k-means centres good enough to choose m by. A warning needs fewer."""


@dataclass(frozen=True)
class FuzzyPlan:
    """Checked parameters."""

    init: Method | np.ndarray
    """A method, or (k, d) working centres."""
    m: float | None
    """None chooses it."""
    n_init: int
    max_iter: int
    tol: float
    advise: bool = True
    """Whether to look for a `safe_m` when a given m collapses the centres."""
    objective = "fuzzy"
    allows_warm_starts = False

    def for_trial(self, start: None) -> Self:
        """Return the plan for one k of a search."""
        return replace(self, advise=False)

    def for_winner(self, start: np.ndarray, centers: np.ndarray, same_rows: bool) -> Self:
        """Return the plan for a search's best k on all rows: a fresh fit."""
        return self


@dataclass
class FuzzySolution(Solution):
    """The best start of a fuzzy fit."""

    m: float = 2.0
    collapsed: bool = False
    safe_m: float | None = None
    """Where a given m collapsed the centres, one to try."""
    no_clusters: bool = False
    """Whether the centres collapsed at the floor of m, and no valleys give cause to go below it."""


def lowered(m: float) -> float:
    """Return the next fuzzifier to try."""
    return round(1 + 0.6 * (m - 1), 6)


def solve_cmeans(
    data: Source, k: int, plan: FuzzyPlan, streams: RandomStreams, tick: Tick = silent
) -> FuzzySolution:
    """Fit with the plan's m, or with the first of 2, 1.6, 1.36, ... that keeps the centres apart.

    Any rows keep their centres apart at a low enough m. So m stops at the floor, unless the rows have groups.
    """
    tick.phase("seeding", 1)
    threshold = plan.tol**2 * data.run(total_variance) if plan.tol else -1.0
    stopping = Stopping(plan.max_iter, threshold, keep_path=k * data.n_features <= PATH_VALUES)
    sample, starts, hard = _starts(data, k, plan, streams)
    least_gaps = COLLAPSED * np.array([CenterGaps(centers).nearest for centers in hard])
    # A centre that starts from k-means is compared with its own gap there, which also shows a small cluster's
    # centre drifting into a large one. Other starts have no such pairing, so they use the least gap.
    if hard is not starts or plan.m is not None:
        least_gaps = least_gaps.min(axis=1)

    floor = max(noise_floor(sample), LEAST_AUTO_M)
    has_groups = cache(
        lambda: SearchRows(data, enough_rows(k), k, streams.child("groups"), True).has_groups(k)
    )

    def lower_until_apart(rows: Source, starts: np.ndarray, m: float, stopping: Stopping) -> FuzzySolution:
        while True:
            # From k-means centres, a collapse can be seen coming and need not be run to its slow end.
            give_up = hard is starts and m != floor and lowered(m) >= LEAST_AUTO_M
            solution = _best_start(rows, starts, least_gaps, m, stopping, tick, give_up)
            solution.no_clusters = solution.collapsed and m == floor and not has_groups()
            if solution.no_clusters or not solution.collapsed or lowered(m) < LEAST_AUTO_M:
                return solution
            m = floor if m > floor > lowered(m) else lowered(m)

    trial = replace(stopping, keep_path=False)
    if plan.m is None:
        testable = 1 < k <= data.n_rows / TESTABLE_ROWS_A_CLUSTER
        if testable and is_round(data, streams.rng("directions")) and not has_groups():
            # From k-means centres, skewed or normalised noise would stay in a local optimum.
            together = np.broadcast_to(starts[:1, :1], starts[:1].shape).copy()
            return replace(
                _best_start(data, together, least_gaps, floor, stopping, tick, False), no_clusters=True
            )
        m = 2.0 if sample is data else lower_until_apart(sample, starts, 2.0, trial).m
        return lower_until_apart(data, starts, m, stopping)
    solution = _best_start(data, starts, least_gaps, plan.m, stopping, tick, give_up=False)
    if solution.collapsed and plan.advise:
        solution.safe_m = min(2.0, lowered(plan.m))
        # A run of a fixed length should not take several times as long for the sake of its warning.
        if plan.tol:
            solution.safe_m = lower_until_apart(sample, hard, solution.safe_m, trial).m
    return solution


def _starts(
    data: Source, k: int, plan: FuzzyPlan, streams: RandomStreams
) -> tuple[Source, np.ndarray, np.ndarray]:
    """Return a sample, the starts, and the k-means centres that each start leads to."""
    if isinstance(plan.init, np.ndarray):
        sample = data.sample(max(4096, 32 * k), streams.rng("sample")).gathered()
        starts = plan.init[None]
    else:
        sample = search_sample(data, k, streams)
        if plan.init == "k-means":
            fits = (
                solve_kmeans(sample, k, KMeansPlan(), streams.child("k-means", i)) for i in range(plan.n_init)
            )
            starts = np.stack([fit.centers for fit in fits])
            return sample, starts, starts
        starts = starting_centers(
            data if plan.init == "random" else sample, k, plan.init, range(plan.n_init), streams
        )
    stopping = Stopping(REFERENCE_STEPS // (1 if plan.m is None else 3), 0.0)
    hard = np.stack([lloyd(sample, start[None], stopping).centers[0] for start in starts])
    if not isinstance(plan.init, np.ndarray):
        # Equal centres stay equal under the fuzzy update, so such starts use their k-means centres.
        twins = [len({center.tobytes() for center in start + 0.0}) < k for start in starts]
        starts[twins] = hard[twins]
    return sample, starts, hard


def _best_start(
    data: Source,
    starts: np.ndarray,
    least_gaps: np.ndarray,
    m: float,
    stopping: Stopping,
    tick: Tick,
    give_up: bool,
) -> FuzzySolution:
    tick.phase(f"m = {m:g}", len(starts) * stopping.max_iter)
    size = data.run(starts_per_batch, starts.shape[1])

    def run_batch(first: int) -> tuple[float, FuzzySolution]:
        run = data.run(start_fuzzy, starts[first : first + size], m, stopping)
        next_look = 4
        while Status.RUNNING in run.status.tolist():
            before = int(run.n_iter.sum())
            run.advance()
            tick(int(run.n_iter.sum()) - before)
            if give_up and len(starts) == 1 and run.n_iter[0] >= next_look:
                next_look += 1 + next_look // 2
                # Back ends return from `advance` at different steps, so only a sure collapse may end the run.
                if (CenterGaps(run.centers[0]).nearest < least_gaps[0] / 4).any():
                    break
        scores = data.run(fuzzy_sums, run.centers, m).objective if len(starts) > 1 else np.zeros(1)
        best = int(scores.argmin())
        collapsed = (CenterGaps(run.centers[best]).nearest < least_gaps[first + best]).any()
        return scores[best], FuzzySolution(run, best, m, bool(collapsed))

    return min(map(run_batch, range(0, len(starts), size)), key=lambda result: result[0])[1]
