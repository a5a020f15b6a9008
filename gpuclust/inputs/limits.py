"""The largest input that is accepted. Past a limit the refusal comes before any data is read."""

MAX_ROWS = 2**40
MAX_FEATURES = 2**20
MAX_CLUSTERS = 2**20
MAX_CENTER_VALUES = 2**30
"""Clusters times features."""
MAX_STARTS = 10_000
