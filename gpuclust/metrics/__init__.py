"""Validity indices, objectives, distances and neighbours."""
