"""Exact, reproducible clustering on GPUs and CPUs."""

__version__ = "0.1.0"
