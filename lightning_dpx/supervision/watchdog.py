"""A thread on each rank that notices a failed or stuck rank while the main thread is blocked.

It talks through the job's store and samples the main thread's stack, so a step pays nothing for it.
"""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from torch.distributed import Store

from lightning_dpx.supervision import children

GRACE = 5.0  # Seconds that the main thread gets to notice a failure and unwind by itself.
_STORE_LOST = "rank 0 died or left the job, and took the job's store with it"
_TICK = 0.5
_ROLL_CALL = 2.0
# A rank that is in one of these waits in a collective of Lightning's or the user's, or for a GPU that does.
_WAITING_FILES = (os.path.join("torch", "distributed", ""), os.path.join("torch", "cuda", ""))


class Watchdog:
    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        stall_timeout: float,
        progress: Callable[[], tuple[int, int | None, bool]],
    ) -> None:
        """``progress`` gives a count that grows with every exchange, the step (None at start-up), and whether the
        rank waits in one."""
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = stall_timeout
        self._progress = progress
        self._first_report = min(120.0, stall_timeout / 2)
        self._tick = min(_TICK, stall_timeout / 10)
        self._main = threading.get_ident()
        self._stopped = threading.Event()
        self._mark: object = None
        self._moved_at = time.monotonic()
        self._waiting_since: float | None = None
        self._reported = False
        self._cause: str | None = None  # Kept here, since the store may end before this rank asks for it.
        self._released = False  # This rank has told rank 0 that it can do without the store.
        self._thread = threading.Thread(target=self._watch, name="dpx-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)
        with contextlib.suppress(RuntimeError):
            self._release_store()
            if self._rank == 0:
                self._keep_store_until_released()

    def _keep_store_until_released(self) -> None:
        """The store ends with rank 0, and a rank that did not know why would take rank 0 for dead."""
        self._store.set("rank 0 is leaving", "")
        deadline = time.monotonic() + _ROLL_CALL
        receipts = [f"released/{rank}" for rank in range(self._size)]
        while not self._store.check(receipts) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _release_store(self) -> None:
        if not self._released:
            self._released = True
            self._store.set(f"released/{self._rank}", "")

    def _hear(self) -> str:
        self._cause = self._store.get("fault").decode()
        self._release_store()
        return self._cause

    def announce(self, cause: str) -> None:
        """Tell the other ranks why the job is ending, unless one of them was first."""
        with contextlib.suppress(RuntimeError):
            self._store.set(f"alive/{self._rank}", "")
            self._store.compare_set("fault", "", cause)
            self._hear()

    def find_cause(self, known: str | None) -> str:
        """After this rank lost another: what that rank said, or how it died, or at least which one it is."""
        deadline = time.monotonic() + _ROLL_CALL
        try:
            self._store.set(f"alive/{self._rank}", "")
            self._store.set("roll call", "")
            while not self._store.check(["fault"]):
                if (cause := known or children.first_death()) or time.monotonic() > deadline:
                    gone = [
                        rank for rank in range(self._size) if not cause and not self._store.check([f"alive/{rank}"])
                    ]
                    self.announce(cause or f"{_ranks(gone)} died or left the job without a word")
                time.sleep(0.02)
            return self._hear()
        except RuntimeError:
            self._released = True
            return self._cause or known or _STORE_LOST

    def _watch(self) -> None:
        cause = None
        while cause is None and not self._stopped.wait(self._tick):
            if self._released and self._cause is None and not self._waits():
                continue  # Rank 0 has finished, which is a fault only if this rank waits for it.
            try:
                leaving = self._store.check(["rank 0 is leaving"])  # Read first: a fault is set before it.
                if self._store.check(["roll call"]):
                    self._store.set(f"alive/{self._rank}", "")
                self._look_for_stall()
                if self._store.check(["fault"]):
                    cause = self._hear()
                elif leaving:
                    self._release_store()
            except RuntimeError:
                cause = self._cause or _STORE_LOST
        if cause is not None and not self._stopped.wait(1.5 if cause.startswith("stall") else GRACE):
            children.end_job(cause, speak=self._rank == 0 or not children.is_child())

    def _waits(self) -> bool:
        file = sys._current_frames()[self._main].f_code.co_filename
        return self._progress()[2] or any(part in file for part in _WAITING_FILES)

    def _look_for_stall(self) -> None:
        now = time.monotonic()
        (exchanges, step, _) = self._progress()
        if exchanges != self._mark:
            self._mark = exchanges
            self._moved_at = now
            self._waiting_since = None
            self._reported = False
            return
        waiting = self._waits()
        self._waiting_since = (self._waiting_since or now) if waiting else None
        if now - self._moved_at < self._first_report / 2:
            return
        stack = "".join(traceback.format_stack(sys._current_frames()[self._main], limit=12))
        status = {"exchanges": exchanges, "step": step, "waiting": waiting, "stack": stack}
        self._store.set(f"status/{self._rank}", json.dumps(status))
        waited = now - self._waiting_since if self._waiting_since else 0
        if waited <= (self._timeout if self._reported else self._first_report):
            return
        report, first_waiting = self._describe_stall(exchanges, waited)
        if report is None:
            self._waiting_since = now
        elif self._reported:
            self.announce(f"stall: {report}")
        else:
            self._reported = True
            if first_waiting == self._rank:
                ending = f"The job ends after stall_timeout={self._timeout:g} s."
                sys.stderr.write(f"\ndpx: {report}. {ending}\n")

    def _describe_stall(self, exchanges: int, waited: float) -> tuple[str | None, int]:
        """The report, or None while a rank is still starting up, and the first rank that waits."""
        statuses: dict[int, Any] = {}
        for rank in range(self._size):
            status = json.loads(self._store.get(f"status/{rank}")) if self._store.check([f"status/{rank}"]) else None
            statuses[rank] = status if status and abs(status["exchanges"] - exchanges) <= 1 else None
        waiting = [rank for rank, status in statuses.items() if status and status["waiting"]]
        stuck = [rank for rank in statuses if rank not in waiting] or waiting  # If all wait, it is for each other.
        if any(status and status["step"] is None for status in map(statuses.get, stuck)):
            return None, self._rank
        lines = [f"the other ranks have waited {waited:.0f} s for {_ranks(stuck)}."]
        for rank in stuck[:4]:
            if status := statuses[rank]:
                lines.append(f"Stack of rank {rank}:\n{status['stack']}rank {rank} is stuck at step {status['step']}")
            else:
                lines.append(f"rank {rank} is stuck and does not answer: it is frozen, cut off, or holds the GIL")
        return "\n".join(lines), min(waiting, default=self._rank)


def _ranks(ranks: list[int]) -> str:
    return "rank " + ", ".join(map(str, ranks)) if ranks else "a rank"
