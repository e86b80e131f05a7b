"""Let one rank read a folder of checkpoints for all, although the ranks are not connected yet.

Whoever comes first takes a lock in the folder, and leaves its answer there. No rank waits for one that never calls.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from lightning_dpx.checkpoint.atomic import replacing
from lightning_dpx.seeding import derive_seed

_ANSWER = ".dpx-latest.json"
_VALID_SECONDS = 600  # A file can go bad without a change in its size or time.


class Choice(NamedTuple):
    """The chosen checkpoint, and the warnings about those that were passed over."""

    path: str | None
    warnings: list[str]


def choose_once(folder: Path, paths: Sequence[str], choose: Callable[[], Choice]) -> Choice:
    """Call ``choose`` on the first rank to come, or on each where the folder cannot be written or locked."""
    answer = folder / _ANSWER
    choice = None
    with contextlib.suppress(OSError, NotImplementedError):
        stats = {path: os.stat(path) for path in sorted(paths)}
        listing = derive_seed(repr([(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]))
        lock = FileLock(answer.with_suffix(".lock"))
        while choice is None and (choice := _read(answer, listing)) is None:
            with contextlib.suppress(Timeout), lock.acquire(timeout=0.5, poll_interval=0.25):
                if (choice := _read(answer, listing)) is None:
                    choice = choose()
                    with replacing(answer) as temporary:
                        temporary.write_text(json.dumps([listing, time.time(), *choice]))
    return choice or choose()


def _read(answer: Path, listing: int) -> Choice | None:
    try:
        its_listing, written, path, warnings = json.loads(answer.read_text())
    except (FileNotFoundError, ValueError):
        return None
    return Choice(path, warnings) if its_listing == listing and abs(time.time() - written) < _VALID_SECONDS else None
