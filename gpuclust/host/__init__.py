"""Threads, memory checks and linear algebra on the host, for algorithms and back ends alike."""
