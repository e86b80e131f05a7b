"""Find the stuck rank when the ranks have long waited for each other. Each leaves a status, and one reads them."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch.distributed import Store

_MOST_NAMED = 16
_MOST_STACKS = 4


class Status(NamedTuple):
    """Where a rank is, as it tells the others."""

    exchanges: int  # That the rank has completed.
    step: int | None  # None at start-up.
    waits: bool  # For other ranks.


def name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" * (len(ranks) > _MOST_NAMED)
    return f"rank {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}" if ranks else "a rank"


@dataclass
class StallWatch:
    """One rank's part in timing a stall, reporting it once, and ending the job."""

    _store: Store
    _rank: int
    _size: int
    _timeout: float
    _stack: Callable[[], str]
    _published: Status | None = None
    _waiting_since: float | None = None
    _exchanges: int = -1
    _reports: int = 0  # That have been due since the last exchange.

    def look(self, status: Status, quiet: float) -> str | None:
        """Call now and then while no exchange has completed for ``quiet`` seconds. Gives the reason to end the job."""
        now = time.monotonic()
        first_report = min(120.0, self._timeout / 2)
        if status.exchanges != self._exchanges:
            self._exchanges = status.exchanges
            self._waiting_since = now - quiet
            self._reports = 0
        self._waiting_since = (self._waiting_since or now) if status.waits else None
        if quiet >= first_report / 4 and status != self._published:
            self._published = status
            self._store.set(f"status/{self._rank}", json.dumps([*status, self._stack()]))

        waited = 0 if self._waiting_since is None else now - self._waiting_since
        if waited <= (self._timeout * self._reports or first_report):
            return None
        self._reports += 1
        is_reporter = self._store.add(f"reporter/{status.exchanges}/{self._reports}", 1) == 1
        report = self._describe(waited) if is_reporter else None
        if report is None or self._reports > 1:
            return report
        sys.stderr.write(f"\ndpx: {report}. The job ends after stall_timeout={self._timeout:g} s.\n")
        return None

    def _describe(self, waited: float) -> str | None:
        """The report of the stall, or None while a rank is still starting up."""
        answers: dict[int, tuple[Status, str]] = {}
        for rank in range(self._size):
            if self._store.check([f"status/{rank}"]):
                exchanges, step, waits, stack = json.loads(self._store.get(f"status/{rank}"))
                if abs(exchanges - self._exchanges) <= 1:
                    answers[rank] = Status(exchanges, step, waits), stack
        waiting = {rank for rank, (status, _) in answers.items() if status.waits}
        # If all wait, it is for each other.
        stuck = [rank for rank in range(self._size) if rank not in waiting] or sorted(waiting)
        if any(rank in answers and answers[rank][0].step is None for rank in stuck):
            return None
        lines = [f"the other ranks have waited {waited:.0f} s for {name_ranks(stuck)}."]
        for rank in stuck[:_MOST_STACKS]:
            if rank in answers:
                status, stack = answers[rank]
                lines.append(f"Stack of rank {rank}:\n{stack}rank {rank} is stuck at step {status.step}")
            else:
                lines.append(f"rank {rank} is stuck and does not answer: it is frozen, cut off, or holds the GIL")
        return "\n".join(lines)
