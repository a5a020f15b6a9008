"""Progress bars, for terminals and notebooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Tick = Callable[[int], object]
"""Reports that some more steps are done."""


def silent(steps: int) -> None:
    """Report nothing."""


@contextmanager
def progress(verbose: bool, title: str, total: int | None = None, unit: str = "it") -> Iterator[Tick]:
    """Show a bar while the block runs, if `verbose`."""
    if not verbose:
        yield silent
        return
    from tqdm.auto import tqdm

    with tqdm(desc=title, total=total, unit=unit) as bar:
        yield bar.update
