"""Many wide rows: the default k-means beside SuperKMeans, and FLAME beside EVoC.

Fashion-MNIST comes from ``--fashion``, the token embeddings from the Hugging Face Hub, and the photographs
from scikit-learn.
"""

import argparse
import gzip
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.metrics import adjusted_rand_score

from benchmarks.common import describe_machine, print_header, print_row, seconds
from gpuclust import FLAME, KMeans, metrics

FULL_RUN = {"iters": 25, "hierarchical": False, "sampling_fraction": 1.0, "early_termination": False}
CASES = {
    "fashion": ("fashion", 1024),
    "patches": ("patches", 1024),
    "tokens": ("tokens", 2048),
    "tokens-16k": ("tokens", 16_384),
}


def fashion(folder):
    images, labels = (
        gzip.decompress((Path(folder) / f"train-{name}-ubyte.gz").read_bytes())
        for name in ("images-idx3", "labels-idx1")
    )
    return np.frombuffer(images, "u1", offset=16).reshape(-1, 784).astype("f4"), np.frombuffer(
        labels, "u1", offset=8
    )


def tokens():
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    path = hf_hub_download("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "model.safetensors")
    return safe_open(path, "np").get_tensor("embeddings.word_embeddings.weight")[:120_000].copy()


def patches():
    greys = (image.mean(axis=2, dtype="f4") for image in load_sample_images().images)
    return np.vstack(
        [extract_patches_2d(grey, (12, 12), max_patches=100_000, random_state=0) for grey in greys]
    ).reshape(-1, 144)


def timed(call, patience=8):
    """Return the least seconds of up to three calls, and the result."""
    times = []
    while len(times) < 3 and sum(times) < patience:
        time.sleep(0.2)
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def compare_kmeans(name, X, k, efforts):
    from superkmeans import SuperKMeans

    def sse(centers):
        return float(np.square(metrics.nearest_neighbors(centers, 1, X)[0], dtype=float).sum())

    KMeans(100).fit(X[:6000])  # compiles
    full, centers = timed(lambda: SuperKMeans(k, X.shape[1], **FULL_RUN).train(X))
    reference, shape = sse(centers), f"{name}, {len(X):,} × {X.shape[1]}, k = {k:,}"

    def report(what, took, error, verdict=""):
        print_row(
            shape,
            what,
            seconds(took),
            f"{full / took:.2f}×",
            f"{100 * (error / reference - 1):+.2f}%",
            verdict,
        )

    report("SuperKMeans, full run", full, reference)
    quick, centers = timed(lambda: SuperKMeans(k, X.shape[1]).train(X))
    report("SuperKMeans, defaults", quick, rough := sse(centers))
    for effort in efforts:
        took, model = timed(lambda effort=effort: KMeans(k, effort=effort, random_state=0).fit(X))
        met = (
            took <= quick and model.inertia_ < rough
            if effort < 1
            else took <= full / 2 and model.inertia_ <= 0.985 * reference
        )
        report(
            f"effort={effort:g}", took, model.inertia_, "" if effort > 1 else "met" if met else "**missed**"
        )


def flame_alone(folder):
    X, y = fashion(folder)
    FLAME(metric="cosine", search="approximate").fit(X[:6000])
    took, labels = timed(lambda: FLAME(metric="cosine").fit_predict(X))
    return took, adjusted_rand_score(y, labels), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def compare_flame(folder):
    from evoc import EVoC

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        ours, ari, gigabytes = pool.submit(flame_alone, folder).result()
    X, y = fashion(folder)
    EVoC().fit(X[:6000])
    theirs, labels = timed(lambda: EVoC(random_state=0).fit_predict(X))
    search, (found, _) = timed(
        lambda: metrics.nearest_neighbors(X, 10, metric="cosine", search="approximate")
    )
    recall = (found[::20] <= metrics.nearest_neighbors(X, 11, X[::20], "cosine")[0][:, -1:]).mean()
    print_header("Fashion-MNIST, cosine", "Result", "Target")
    print_row("FLAME's time", f"{seconds(ours)}; EVoC {seconds(theirs)}: {theirs / ours:.2f}×", "2×")
    print_row("ARI", f"{ari:.3f}; EVoC {adjusted_rand_score(y, labels):.3f}", 0.44)
    print_row("The process's peak memory", f"{gigabytes:.2f} GB", "1.5 GB")
    print_row("True neighbours found", f"{recall:.1%} in {seconds(search)}", "95%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} and flame; by default all")
    parser.add_argument(
        "--fashion", default="/usr/share/datasets/fashion-mnist", help="where Debian's package puts it"
    )
    parser.add_argument("--efforts", type=float, nargs="+", default=[0.1, 1, 8])
    options = parser.parse_args()
    describe_machine("superkmeans", "evoc")
    load = {"fashion": lambda: fashion(options.fashion)[0], "patches": patches, "tokens": tokens}
    cases = options.cases or [*CASES, "flame"]
    if cases != ["flame"]:
        print_header("Data", "Fit", "Time", "Speed-up on the full run", "SSE against it", "Target")
    for name, k in [CASES[case] for case in cases if case != "flame"]:
        compare_kmeans(name, load[name](), k, options.efforts)
    if "flame" in cases:
        compare_flame(options.fashion)


if __name__ == "__main__":
    main()
