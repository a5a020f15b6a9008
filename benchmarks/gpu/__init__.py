"""Every feature on a GPU, beside the installed peers: ``python -m benchmarks.gpu``."""
