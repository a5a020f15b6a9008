"""Dask arrays as partitioned data."""
