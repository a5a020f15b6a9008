"""Every validity index by its plain formula, in float64, with all distances in memory."""

import math

import numpy as np
from scipy.spatial.distance import cdist, pdist
from scipy.special import logsumexp, xlogy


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


def dbcv(X, labels):
    """Follow the definition with whole matrices, and take the powers in logarithms."""
    distances, core = cdist(X, X), np.zeros(len(X))
    clusters = [rows for j in set(labels) - {-1} if len(rows := np.flatnonzero(labels == j)) > 1]
    for rows in clusters:
        for row in rows:
            if len(apart := distances[row, rows][distances[row, rows] > 0]):
                log_mean = logsumexp(-X.shape[1] * np.log(apart)) - np.log(len(rows) - 1)
                core[row] = np.exp(-log_mean / X.shape[1])
    # Rounding keeps the ties that rows with the same distances have.
    reach = np.maximum(distances, np.maximum.outer(core, core))
    rank, inner, sparseness = (reach / reach.max()).round(12), [], []
    for rows in clusters:
        tree, edges = rows[:1], []
        while len(outside := np.setdiff1d(rows, tree)):
            new, old = divmod(rank[np.ix_(outside, tree)].argmin(), len(tree))
            edges.append((outside[new], tree[old]))
            tree = np.union1d(tree, outside[new])
        degree = np.bincount(np.ravel(edges), minlength=len(X))
        inner.append(rows[degree[rows] > 1] if len(rows) > 2 else rows[:1])
        sparseness.append(max(reach[e] for e in [e for e in edges if degree[list(e)].min() > 1] or edges))
    total = 0
    for rows, own, within in zip(clusters, inner, sparseness, strict=True):
        between = min(reach[np.ix_(own, other)].min() for other in inner if other is not own)
        total += len(rows) * (between - within) / max(between, within)
    return total / len(X)
