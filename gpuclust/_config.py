"""A report of the installation, for users and bug reports."""

import platform
from importlib.metadata import version

from gpuclust._version import __version__
from gpuclust.backends.switch import available_backends, requested_backend
from gpuclust.host.threads import thread_count


def show_config() -> None:
    """Print the versions, CPU threads, back ends and GPUs that gpuclust sees."""
    from gpuclust.backends.cuda import device

    libraries = ("numpy", "scipy", "scikit-learn", "numba")
    print(f"gpuclust {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(f"{name} {version(name)}" for name in libraries))
    print(f"CPU threads: {thread_count()}")
    print(f"Back ends: {', '.join(available_backends())} (selected: {requested_backend('auto')})")
    for line in device.describe():
        print(line)
