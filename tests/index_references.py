"""Every validity index by its plain formula, in float64, with all distances in memory."""

import math

import numpy as np
from scipy.spatial.distance import cdist, pdist
from scipy.special import xlogy


def silhouettes(X, labels, metric="euclidean"):
    distances = cdist(X, X, metric)
    np.fill_diagonal(distances, 0)
    names, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    sums, every = distances @ (codes[:, None] == np.arange(len(names))), np.arange(len(X))
    a = sums[every, codes] / np.maximum(sizes[codes] - 1, 1)
    sums[every, codes] = np.inf
    b = (sums / sizes).min(axis=1)
    return np.where(sizes[codes] > 1, (b - a) / np.maximum(a, b), 0)


def hard_indices(X, labels):
    """Return each index by the name of its function. Davies-Bouldin is there for both scatters."""
    X, labels = np.asarray(X, np.float64), np.asarray(labels)
    masks = [labels == name for name in np.unique(labels)]
    (n, d), k, distances = X.shape, len(masks), cdist(X, X)
    sizes = np.array([mask.sum() for mask in masks])
    centers = np.array([X[mask].mean(axis=0) for mask in masks])
    spokes = [np.linalg.norm(X[mask] - center, axis=1) for mask, center in zip(masks, centers, strict=True)]
    radii, errors = np.array([s.mean() for s in spokes]), np.array([(s**2).sum() for s in spokes])
    gaps = cdist(centers, centers) + np.diag(np.full(k, np.inf))
    from_mean, same = np.linalg.norm(X - X.mean(axis=0), axis=1), labels[:, None] == labels
    bcd = (sizes * np.linalg.norm(centers - centers.mean(axis=0), axis=1)).sum() / (n * k)
    between = (sizes * ((centers - X.mean(axis=0)) ** 2).sum(axis=1)).sum()
    rms = np.sqrt(errors / sizes)
    enclosures = np.array([distances[~mask][:, mask].max(axis=1).min() for mask in masks])
    return {
        "dunn_score": distances[~same].min() / distances[same].max(),
        "davies_bouldin_score": ((radii[:, None] + radii) / gaps).max(axis=1).mean(),
        "davies_bouldin_rms": ((rms[:, None] + rms) / gaps).max(axis=1).mean(),
        "silhouette_score": silhouettes(X, labels).mean(),
        "score_function": -math.expm1(-math.exp((bcd - radii.sum()) / np.ptp(X, axis=0).max())),
        "calinski_harabasz_score": (between / (k - 1)) / (errors.sum() / (n - k)),
        "rmsstd_score": math.sqrt(errors.sum() / (d * (n - k))),
        "r_squared_score": 1 - errors.sum() / (from_mean**2).sum(),
        "cs_score": sum(distances[m][:, m].max(axis=1).mean() for m in masks) / gaps.min(axis=1).sum(),
        "cop_score": (sizes * radii / enclosures).sum() / n,
        "sv_score": gaps.min(axis=1).sum()
        / sum(np.sort(s)[-math.ceil(len(s) / 10) :].mean() for s in spokes),
        "i_score": (from_mean.sum() / (sizes * radii).sum() * pdist(centers).max() / k) ** 2,
        "sse": errors.sum(),
        "variance": (errors / sizes).sum(),
        "weighted_inertia": (errors * sizes / n).sum(),
    }


def fuzzy_indices(X, U, centers, m):
    """Return each fuzzy index by the name of its function."""
    X, U, centers = (np.asarray(array, np.float64) for array in (X, U, centers))
    n, k = U.shape
    objective, coefficient = (U**m * cdist(X, centers, "sqeuclidean")).sum(), (U**2).sum() / n
    leads = np.diff(np.sort(U)[:, -2:])[:, 0]
    return {
        "partition_coefficient": coefficient,
        "modified_partition_coefficient": 1 - k * (1 - coefficient) / (k - 1),
        "partition_entropy": -xlogy(U, U).sum() / n,
        "xie_beni_score": objective / (n * pdist(centers).min() ** 2),
        "fukuyama_sugeno_score": objective - (U**m * ((centers - X.mean(axis=0)) ** 2).sum(axis=1)).sum(),
        "fuzzy_silhouette_score": np.average(silhouettes(X, U.argmax(axis=1)), weights=leads),
    }
