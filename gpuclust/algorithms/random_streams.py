"""Random streams. Each purpose and each restart has its own, so batching and back ends change no draw."""

import zlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RandomStreams:
    """A node in a tree of seed sequences."""

    entropy: int
    path: tuple[int, ...] = ()

    def child(self, purpose: str, number: int = 0) -> "RandomStreams":
        """Return the independent streams for one purpose."""
        return RandomStreams(self.entropy, (*self.path, zlib.crc32(purpose.encode()), number))

    def rng(self, purpose: str, number: int = 0) -> np.random.Generator:
        """Return the generator for one purpose."""
        path = self.child(purpose, number).path
        return np.random.default_rng(np.random.SeedSequence(self.entropy, spawn_key=path))
