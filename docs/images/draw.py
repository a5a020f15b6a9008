"""Draws the manual's pictures, overview.png and digits.png, next to this file."""

from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits, make_circles, make_moons
from sklearn.manifold import TSNE

from gpuclust import FLAME, BestK, FuzzyCMeans, KMeans, datasets, plot


def save(figure, name):
    """A palette of 256 colours makes the file a third of the size."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    picture.quantize(256, Image.Quantize.FASTOCTREE).save(Path(__file__).with_name(name), optimize=True)


blobs, _ = datasets.make_unbalanced(6000, n_clusters=8, ratio=10, random_state=0)
search = BestK(k_range=range(2, 16), random_state=0).fit(blobs)
overlapping, _ = datasets.make_overlapping(6000, n_clusters=3, random_state=0)
shapes = np.vstack(
    [
        make_moons(1500, noise=0.05, random_state=0)[0],
        1.3 * make_circles(2000, noise=0.035, factor=0.45, random_state=0)[0] + [0.5, 2.9],
        np.random.default_rng(0).uniform([-1.8, -1], [2.8, 4.6], (40, 2)),
    ]
)

figure = Figure(figsize=(12, 3.4), dpi=130, layout="constrained")
panels = figure.subplots(1, 4)
plot.clusters(blobs, search, ax=panels[0]).set_title("k-means")
plot.best_k(search, ax=panels[1]).set(title="The choice of k", ylabel="vote", yticks=[])
fuzzy = FuzzyCMeans(3, random_state=0).fit(overlapping)
plot.memberships(overlapping, fuzzy, ax=panels[2]).set_title("Fuzzy c-means memberships")
plot.clusters(shapes, FLAME(4).fit(shapes), ax=panels[3]).set_title("FLAME: shapes and outliers")
for panel in panels[[0, 2, 3]]:
    panel.get_legend().remove()
    panel.set(xlabel="", ylabel="", xticks=[], yticks=[])

save(figure, "overview.png")

pixels, digit = load_digits(return_X_y=True)
model = KMeans(10, random_state=0).fit(pixels)
figure = Figure(figsize=(12, 4.4), dpi=100, layout="constrained")
left, right = figure.subplots(1, 2)
plot.clusters(pixels, model, digit, embedding=TSNE(random_state=0).fit_transform(pixels), ax=left)
plot.agreement(model, digit, ax=right)
save(figure, "digits.png")
