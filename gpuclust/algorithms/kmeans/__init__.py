"""k-means: seeding, Lloyd's algorithm and refinement."""
