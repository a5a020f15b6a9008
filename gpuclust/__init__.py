"""Exact, reproducible clustering on GPUs and CPUs."""

from gpuclust import datasets, metrics, plot
from gpuclust._config import show_config
from gpuclust._version import __version__ as __version__
from gpuclust.backends.switch import available_backends, use_backend
from gpuclust.flame import FLAME
from gpuclust.fuzzy import FuzzyCMeans
from gpuclust.kmeans import KMeans
from gpuclust.many import fit_many
from gpuclust.selection import BestK

__all__ = [
    "FLAME",
    "BestK",
    "FuzzyCMeans",
    "KMeans",
    "available_backends",
    "datasets",
    "fit_many",
    "metrics",
    "plot",
    "show_config",
    "use_backend",
]
