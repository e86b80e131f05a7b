"""Show on standard error that long work goes on: as a bar in a terminal, and as plain lines in a log or a notebook."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tqdm import tqdm

from lightning_dpx.errors import say

SILENT_SECONDS = 2.0  # Work that ends sooner shows nothing.
_SECONDS_BETWEEN_LINES = 10.0


@dataclass(frozen=True)
class Progress:
    """The progress display of one command. It is handed to the processes that do the work."""

    command: str
    is_shown: bool = True
    began: float = field(default_factory=time.time)

    def say(self, text: str) -> None:
        if self.is_shown and (seconds := time.time() - self.began) >= SILENT_SECONDS:
            say(f"{self.command}: {text} ({seconds:.0f} s)", sys.stderr)

    @contextmanager
    def task(self, name: str, steps: int) -> Iterator[Callable[[int], object]]:
        """Show one run of about ``steps`` steps. Yields the function to call with the number of steps done."""
        delay = max(0, self.began + SILENT_SECONDS - time.time())
        if self.is_shown and sys.stderr.isatty():
            with tqdm(desc=f"{self.command}: {name}", total=steps, unit="step", leave=False, delay=delay) as bar:
                yield lambda done: bar.update(min(done, steps) - bar.n)
            return
        next_line = time.time() + delay

        def show(done: int) -> None:
            nonlocal next_line
            if time.time() >= next_line:
                next_line = time.time() + _SECONDS_BETWEEN_LINES
                self.say(f"{name}, step {done}" if done else name)

        show(0)
        yield show
