"""The peers' calls. Each takes rows on the device, and returns an answer in gpuclust's terms.

The plain versions are what a user would write with an array library `xp`: CuPy, or NumPy in a rehearsal.
"""

PACKAGES = {"FlashLib": "flashlib", "flash-kmeans": "flash_kmeans", "cuML": "cuml", "CuPy's KDTree": "cupyx"}
_BLOCK_VALUES = 1 << 28


def _tensor(array):
    import torch

    return torch.from_dlpack(array)


def flashlib_lloyd(xp, X, k, steps):
    import flashlib

    rows = _tensor(X)  # the starting centres are overwritten, hence the copy
    return flashlib.flash_kmeans(rows, k, max_iters=steps, tol=0.0, init_centroids=rows[None, :k].clone())[1]


def flash_kmeans_lloyd(xp, X, k, steps):
    # The package's own name for this silently becomes a slow version in plain torch if Triton fails to load.
    from flash_kmeans.kmeans_triton_impl import batch_kmeans_Euclid

    rows = _tensor(X)[None]
    return batch_kmeans_Euclid(rows, k, max_iters=steps, tol=0.0, init_centroids=rows[:, :k].clone())[1][0]


def flash_kmeans_tables(xp, X, k, rows):
    from flash_kmeans.kmeans_triton_impl import batch_kmeans_Euclid

    return batch_kmeans_Euclid(_tensor(X).view(-1, rows, X.shape[1]), k, max_iters=25, tol=0.0)[1]


def cuml_lloyd(xp, X, k, steps):
    from cuml.cluster import KMeans

    # cuML refuses tol=0.
    return (
        KMeans(n_clusters=k, init=X[:k].copy(), n_init=1, max_iter=steps, tol=1e-30).fit(X).cluster_centers_
    )


def flashlib_neighbors(xp, X, count):
    import flashlib

    rows = _tensor(X)
    return flashlib.flash_knn(rows, rows, count + 1)[0].sort(dim=1).values[:, 1:].sqrt()


def cuml_neighbors(xp, X, count):
    from cuml.neighbors import NearestNeighbors

    return NearestNeighbors(n_neighbors=count + 1, algorithm="brute").fit(X).kneighbors(X)[0][:, 1:]


def tree_neighbors(xp, X, count):
    from cupyx.scipy.spatial import KDTree

    return KDTree(X).query(X, count + 1)[0][:, 1:]


def cuml_silhouette(xp, X, labels):
    from cuml.metrics.cluster import silhouette_score

    return silhouette_score(X, xp.asarray(labels))


def plain_squares(xp, left, right):
    squares = left @ (-2 * right.T)
    squares += (left * left).sum(axis=1)[:, None]
    squares += (right * right).sum(axis=1)
    return xp.maximum(squares, 1e-12, out=squares)


def _row_blocks(n, columns):
    step = max(1, _BLOCK_VALUES // columns)
    return [slice(start, start + step) for start in range(0, n, step)]


def plain_lloyd(xp, X, k, steps):
    centers = X[:k]
    for _ in range(steps):
        sums, counts = 0, 0
        for rows in _row_blocks(len(X), k):
            labels = plain_squares(xp, X[rows], centers).argmin(axis=1)
            members = (labels[:, None] == xp.arange(k)).astype(X.dtype)
            sums, counts = sums + members.T @ X[rows], counts + members.sum(axis=0)
        centers = sums / xp.maximum(counts, 1)[:, None]
    return centers


def plain_fuzzy(xp, X, k, steps, m):
    centers = X[:k]
    for _ in range(steps):
        squares = plain_squares(xp, X, centers)
        shares = (squares.min(axis=1, keepdims=True) / squares) ** (1 / (m - 1))
        pulls = (shares / shares.sum(axis=1, keepdims=True)) ** m
        centers = pulls.T @ X / pulls.sum(axis=0)[:, None]
    return centers


def plain_distances(xp, X, k):
    return xp.sqrt(plain_squares(xp, X, X[:k]))


def plain_neighbors(xp, X, count):
    def nearest(rows):
        return xp.sort(xp.partition(plain_squares(xp, X[rows], X), count, axis=1)[:, : count + 1], axis=1)

    return xp.sqrt(xp.concatenate([nearest(rows) for rows in _row_blocks(len(X), len(X))])[:, 1:])


def plain_silhouette(xp, X, labels):
    labels = xp.asarray(labels)
    members = (labels[:, None] == xp.arange(int(labels.max()) + 1)).astype(X.dtype)
    blocks = _row_blocks(len(X), len(X))
    sums = xp.concatenate([xp.sqrt(plain_squares(xp, X[rows], X)) @ members for rows in blocks])
    sizes = members.sum(axis=0)
    own = (sums * members).sum(axis=1) / (sizes[labels] - 1)
    other = xp.where(members > 0, xp.inf, sums / sizes).min(axis=1)
    return ((other - own) / xp.maximum(other, own)).mean()


def plain_calinski_harabasz(xp, X, labels):
    labels = xp.asarray(labels)
    sizes = xp.bincount(labels)
    centers = xp.stack([xp.bincount(labels, column) for column in X.T], axis=1) / sizes[:, None]
    within = ((X - centers[labels]) ** 2).sum()
    between = sizes @ ((centers - X.mean(axis=0, dtype="float64")) ** 2).sum(axis=1)
    return between / (len(sizes) - 1) / (within / (len(X) - len(sizes)))
