"""Which settings of KMeans take the time of Faiss's default k-means, and at what SSE.

Faiss trains for 25 iterations on up to 256 rows a centre. Every time includes labelling all rows.
"""

import argparse
from functools import partial

import numpy as np
from sklearn.datasets import load_sample_images

from benchmarks.common import describe_machine, print_header, print_row, seconds
from benchmarks.embeddings import fashion, patches, timed
from gpuclust import KMeans


def pixels():
    return np.vstack([image.reshape(-1, 3) for image in load_sample_images().images]).astype("f4")


def settings(k):
    same_method = {"init": "random", "n_init": 1, "refine": False, "max_iter": 25, "max_samples": 256 * k}
    return {
        "defaults": {},
        "max_samples=256 k": {"max_samples": 256 * k},
        "and effort=0.3": {"max_samples": 256 * k, "effort": 0.3},
        "Faiss's method": same_method,
    }


def compare(name, X, k):
    import faiss

    def train_and_label():
        model = faiss.Kmeans(X.shape[1], k)
        model.train(X)
        model.index.search(X, 1)
        return model.centroids

    theirs, centers = timed(train_and_label, patience=2)
    reference = -KMeans(k, init=centers, max_iter=1).fit(centers).score(X)
    cells = []
    for options in settings(k).values():
        fit = partial(KMeans(k, random_state=0, **options).fit, X)
        fit()  # compiles
        took, model = timed(fit, patience=2)
        cells.append(f"{theirs / took:.2f}×, {model.inertia_ / reference - 1:+.1%}")
    print_row(f"{name}, {len(X):,} × {X.shape[1]}, k = {k:,}", seconds(theirs), *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fashion", default="/usr/share/datasets/fashion-mnist", help="where Debian's package puts it"
    )
    folder = parser.parse_args().fashion
    describe_machine("faiss-cpu")
    print("Each cell has the speed-up on Faiss, and the SSE against Faiss's.")
    print_header("Data", "Faiss", *settings(1))
    for name, X, ks in (
        ("pixels", pixels(), (16, 256)),
        ("patches", patches(), (16, 256)),
        ("fashion", fashion(folder)[0], (10, 256)),
    ):
        for k in ks:
            compare(name, X, k)


if __name__ == "__main__":
    main()
