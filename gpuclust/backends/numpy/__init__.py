"""The NumPy back end: the readable definition of each primitive."""
