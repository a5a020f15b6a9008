"""Stores each estimator in the current format, beside what it must keep predicting."""

import pickle
from pathlib import Path

import numpy as np

from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, datasets
from gpuclust._stored import FORMAT_VERSION

METHODS = ("predict", "predict_proba", "transform")


def behaviour(model, X):
    """Return the results of a model's methods, and its fitted arrays, as dense arrays by name."""
    results = {name: getattr(model, name)(X) for name in METHODS if hasattr(model, name)}
    results |= {
        name: value for name, value in vars(model).items() if name.endswith("_") and hasattr(value, "shape")
    }
    if hasattr(model, "cut"):
        results["cut"] = model.cut(2)
    return {name: value.toarray() if hasattr(value, "toarray") else value for name, value in results.items()}


if __name__ == "__main__":
    folder = Path(__file__).parent / f"format{FORMAT_VERSION}"
    folder.mkdir()
    X, _ = datasets.make_overlapping(120, n_clusters=3, n_features=3, separation=8, random_state=0)
    models = {
        "kmeans": KMeans(3, random_state=0),
        "kmeans_cosine": KMeans(3, metric="cosine", random_state=0),
        "fuzzy": FuzzyCMeans(3, random_state=0),
        "flame": FLAME(3),
        "best_k": BestK(k_range=range(2, 6), random_state=0),
        "best_k_fuzzy": BestK(FuzzyCMeans(), k_range=range(2, 6), random_state=0),
    }
    for model in models.values():
        model.fit(X)
    models["fuzzy_batches"] = FuzzyCMeans(3, random_state=0).partial_fit(X[:60]).partial_fit(X[60:])
    for name, model in models.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model, protocol=4))
        np.savez_compressed(folder / f"{name}.npz", X=X[:20] + 0.1, **behaviour(model, X[:20] + 0.1))
