"""Pictures of clusterings. Matplotlib is imported by the first plot, not with this package."""

from gpuclust.plot.classes import agreement
from gpuclust.plot.panels import memberships, profiles
from gpuclust.plot.points import center_paths, clusters, flame_structure
from gpuclust.plot.scores import best_k, silhouette

__all__ = [
    "agreement",
    "best_k",
    "center_paths",
    "clusters",
    "flame_structure",
    "memberships",
    "profiles",
    "silhouette",
]
