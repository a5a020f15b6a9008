"""FLAME: density peaks, their merging, and memberships."""
