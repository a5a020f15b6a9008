"""Exact, reproducible clustering on GPUs and CPUs."""

from gpuclust import datasets, metrics, plot
from gpuclust._config import show_config
from gpuclust.backends.switch import available_backends, use_backend
from gpuclust.flame import FLAME
from gpuclust.fuzzy import FuzzyCMeans
from gpuclust.kmeans import KMeans
from gpuclust.selection import BestK

__version__ = "0.1.0"
__all__ = [
    "FLAME",
    "BestK",
    "FuzzyCMeans",
    "KMeans",
    "available_backends",
    "datasets",
    "metrics",
    "plot",
    "show_config",
    "use_backend",
]
