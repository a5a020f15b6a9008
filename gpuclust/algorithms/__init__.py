"""Each algorithm once, written against the back ends' primitives."""
