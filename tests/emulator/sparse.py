"""Stands in for `cupyx.scipy.sparse`: a matrix that can only be described and downloaded."""

from tests.emulator.machine import machine


class csr_matrix:
    def __init__(self, host):
        self._host, self.shape, self.dtype = host, host.shape, host.dtype

    def get(self):
        machine().count_transfer("downloads", self._host.data.nbytes)
        return self._host.copy()


def issparse(value):
    return isinstance(value, csr_matrix)
