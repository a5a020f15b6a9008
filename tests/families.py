"""Families of data whose right answer is known, and the rate over seeds at which a claim about them holds.

A family is a function of a random generator, which varies its size, spread and dimension.
"""

import numpy as np
from sklearn.datasets import make_blobs

SEEDS = range(20)
B3 = [[0, 0], [12, 0], [0, 12]]


def assert_usually(claim, seeds=SEEDS, failures=1):
    """Check that ``claim(seed)`` is true on at least 19 seeds of 20, or as many as are asked."""
    failed = [seed for seed in seeds if not claim(seed)]
    assert len(failed) <= failures, f"false on the seeds {failed}"


def gaussians(rng, sizes, centers, spread=1.0):
    """Return round clusters of these sizes, or all of one size."""
    centers = np.asarray(centers, float)
    means = np.repeat(centers, sizes, axis=0)
    return rng.normal(means, spread)


def separate_centers(rng, k, d, gap=8):
    """Return random centres of which no two are closer than `gap`."""
    centers = np.empty((0, d))
    while len(centers) < k:
        center = rng.uniform(-1, 1, d) * gap * k ** (1 / d)
        if (np.linalg.norm(centers - center, axis=1) > gap).all():
            centers = np.vstack([centers, center])
    return centers


def in_any_unit(rng, X):
    """Return the rows as they are, in other units, or standardised as float32."""
    return [X, X * 2.54 + 100, X * 10, ((X - X.mean()) / X.std()).astype(np.float32)][rng.integers(4)]


def grey_levels(rng, rows=(300, 1500)):
    X = gaussians(rng, rng.choice(rows), [[50], [120], [200]], rng.choice([1, 4, 10]))
    return X.round().clip(0, 255).astype(np.uint8)


def rounded_blobs(rng):
    X = gaussians(rng, rng.choice([100, 400]), B3, rng.choice([0.3, 0.5, 1]))
    rounded = slice(rng.integers(1, 3))
    X[:, rounded] = X[:, rounded].round()
    return in_any_unit(rng, X)


def two_groups_of_ratings(rng):
    X = gaussians(
        rng, rng.choice([300, 500]), np.outer([2, 4], np.ones(rng.integers(3, 9))), rng.uniform(0.5, 0.8)
    )
    return in_any_unit(rng, X.round().clip(1, 5))


def two_groups_of_log_counts(rng):
    return np.log1p(rng.poisson(np.repeat([[1], [15]], 300, axis=0), (600, rng.integers(2, 5))))


def many_blobs(k, n):
    return lambda rng: gaussians(rng, n // k, separate_centers(rng, k, rng.choice([2, 3, 8, 30])))


def small_beside_large(rng):
    sizes = [1500, 1500, 50, 50, 15, 15]
    if rng.random() < 0.5:
        return make_blobs(sizes, 30, random_state=rng.integers(2**31))[0]
    return gaussians(rng, sizes, rng.normal(0, 3, (6, 30)))


def _shape(rng):
    return rng.choice([200, 1000]), rng.choice([1, 2, 3, 5, 12])


def _correlated(rng):
    n, d = _shape(rng)
    return 0.9 * rng.normal(size=(n, 1)) + 0.4 * rng.normal(size=(n, d))


ONE_CLOUD = {
    "uniform": lambda rng: rng.random(_shape(rng)),
    "Gaussian": lambda rng: rng.normal(size=_shape(rng)),
    "few wide rows": lambda rng: rng.normal(size=(rng.integers(30, 80), rng.integers(60, 200))),
    "exponential": lambda rng: rng.exponential(size=_shape(rng)),
    "lognormal": lambda rng: rng.lognormal(0, rng.uniform(0.5, 1.5), _shape(rng)),
    "uniform ratings": lambda rng: in_any_unit(rng, rng.integers(1, 6, _shape(rng))),
    "coin flips": lambda rng: in_any_unit(rng, 1 * (rng.random(_shape(rng)) < rng.choice([0.5, 0.5, 0.1]))),
    "rounded Gaussian": lambda rng: in_any_unit(rng, rng.normal(0, rng.uniform(0.5, 3), _shape(rng)).round()),
    "rounded and correlated": lambda rng: _correlated(rng).round(),
    "a flag beside a Gaussian": lambda rng: np.c_[rng.integers(0, 2, 600) * 10, rng.normal(size=600)],
}


def cycle(rng, n=1000, times=17):
    """Return noisy sine waves of every phase, like the genes of a cell cycle."""
    phases = rng.uniform(0, 2 * np.pi, (n, 1))
    waves = rng.exponential(size=(n, 1)) * np.sin(np.linspace(0, 4 * np.pi, times) + phases)
    return waves + rng.normal(0, 0.5, (n, times))
