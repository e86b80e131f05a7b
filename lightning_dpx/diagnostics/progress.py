"""Show on standard error that long work goes on: as a bar in a terminal, and as plain lines in a log or a notebook."""

import sys
import time
from dataclasses import dataclass, field

from tqdm import tqdm

from lightning_dpx.errors import say

SILENT_SECONDS = 2.0  # Work that ends sooner shows nothing.
_SECONDS_BETWEEN_LINES = 10.0


@dataclass(frozen=True)
class Progress:
    """Of one command. It travels to the processes that do the work, which draw their own tasks."""

    command: str
    is_shown: bool = True
    began: float = field(default_factory=time.time)

    @property
    def is_due(self) -> bool:
        return self.is_shown and time.time() >= self.began + SILENT_SECONDS

    def say(self, text: str) -> None:
        if self.is_due:
            say(f"{self.command}: {text} ({time.time() - self.began:.0f} s)", sys.stderr)


class Task:
    """One run of about ``steps`` steps."""

    def __init__(self, progress: Progress, name: str, steps: int) -> None:
        self._progress = progress
        self._name = name
        self._steps = steps
        self._bar: tqdm | None = None
        self._next_line = 0.0
        self.show(0)

    def show(self, done: int) -> None:
        if not self._progress.is_due:
            return
        if sys.stderr.isatty():
            self._draw(done)
        elif time.time() >= self._next_line:
            self._next_line = time.time() + _SECONDS_BETWEEN_LINES
            self._progress.say(f"{self._name}, step {done}" if done else self._name)

    def _draw(self, done: int) -> None:
        if self._bar is None:
            title = f"{self._progress.command}: {self._name}"
            self._bar = tqdm(desc=title, total=max(self._steps, done), initial=done, unit="step", leave=False)
        self._bar.total = max(self._steps, done)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
