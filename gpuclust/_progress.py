"""Progress bars, for terminals and notebooks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Tick:
    """Reports progress to a tqdm bar, if it has one. Calling it says that some more steps are done."""

    def __init__(self, bar: Any = None, title: str = "") -> None:
        self.bar, self.title = bar, title

    def __call__(self, steps: int) -> None:
        if self.bar is not None:
            self.bar.update(steps)

    def phase(self, name: str, total: int, unit: str = "it") -> None:
        """Begin a phase of at most `total` steps."""
        if self.bar is not None:
            self.bar.unit = unit
            self.bar.set_description(f"{self.title}, {name}", refresh=False)
            self.bar.reset(total)


silent = Tick()


@contextmanager
def progress(verbose: bool, title: str, total: int | None = None, unit: str = "it") -> Iterator[Tick]:
    """Show a bar while the block runs, if `verbose`."""
    if not verbose:
        yield silent
        return
    from tqdm.auto import tqdm

    with tqdm(desc=title, total=total, unit=unit) as bar:
        yield Tick(bar, title)
