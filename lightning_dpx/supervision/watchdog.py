"""A thread on each rank that notices a failed, dead or stuck rank while the main thread is blocked.

A step pays nothing for it. While exchanges complete it leaves the job's store alone, and between two that lie far
apart it asks the store one question every six seconds.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from torch.distributed import Store

from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.supervision import children
from lightning_dpx.supervision.stalls import StallWatch, Status, name_ranks

GRACE = 4.0  # Seconds that the main thread gets to notice a failure and unwind by itself.
POLL = 6.0  # Seconds between a rank's questions to the store.
_QUIET = 1.5  # Seconds without an exchange, before the first.
_TICK = 0.5
_BETTER_CAUSE = 1.5  # Seconds in which a dead rank's parent may say how it died.
_STORE_LOST = "rank 0 died or left the job, and took the job's store with it"
# A rank that is in one of these waits in a collective of Lightning's or the user's, or for a GPU that does.
_WAITING_FILES = (os.path.join("torch", "distributed", ""), os.path.join("torch", "cuda", ""))


class Watchdog:
    """The thread that watches one Trainer call on one rank, and passes the cause of a failure between the ranks."""

    def __init__(self, store: Store, group: ProcessGroup, stall_timeout: float, step: Callable[[], int | None]) -> None:
        """``step`` gives None at start-up."""
        self._store = store
        self._group = group
        self._step = step
        self._stalls = StallWatch(store, group.rank, group.size, stall_timeout, self._stack)
        self._tick = min(_TICK, stall_timeout / 10)
        self._quiet = min(_QUIET, stall_timeout / 10)
        self._poll = min(POLL, stall_timeout / 4)
        self._main = threading.get_ident()
        self._stopped = threading.Event()
        self._cause: str | None = None  # Kept here, since the store may end before this rank asks for it.
        self._thread = threading.Thread(target=self._watch, name="dpx-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)

    # The cause of a failure

    def announce(self, cause: str) -> None:
        """Tell the other ranks why the job is ending, unless one of them was first."""
        with contextlib.suppress(RuntimeError):
            self._store.compare_set("fault", "", cause)
            self._hear()

    def _hear(self) -> str:
        self._cause = self._store.get("fault").decode()
        self._store.set(f"heard/{self._group.rank}", "")
        return self._cause

    def find_cause(self, known: str | None = None) -> str:
        """After this rank lost another: what that rank said, or how it died, or at least which one it is."""
        if self._cause is not None:
            return self._cause
        deadline = time.monotonic() + _BETTER_CAUSE
        try:
            while not self._store.check(["fault"]):
                if cause := known or children.first_death():
                    self.announce(cause)
                elif time.monotonic() > deadline:
                    self.announce(f"{name_ranks(self._gone())} died or left the job without a word")
                else:
                    time.sleep(0.1)
            return self._hear()
        except RuntimeError:
            return self._cause or known or _STORE_LOST

    def _gone(self) -> list[int]:
        return [rank for rank in range(self._group.size) if self._group.is_gone(rank)]

    def keep_store_until_all_have_heard(self) -> None:
        """The store ends with rank 0, and a rank that did not know why would take rank 0 for dead."""
        if self._group.rank != 0:
            return
        deadline = time.monotonic() + self._poll + 2 * _TICK
        with contextlib.suppress(RuntimeError):
            while time.monotonic() < deadline:
                alive = set(range(self._group.size)) - set(self._gone())
                if self._store.check([f"heard/{rank}" for rank in alive]):
                    return
                time.sleep(0.1)

    # The thread

    def _watch(self) -> None:
        if (cause := self._wait_for_a_fault()) is None:
            return
        deadline = time.monotonic() + (1 if cause.startswith("stall") else GRACE)
        self.keep_store_until_all_have_heard()
        if not self._stopped.wait(max(0, deadline - time.monotonic())):
            children.end_job(cause, speak=self._group.rank == 0 or not children.is_child())

    def _wait_for_a_fault(self) -> str | None:
        group = self._group
        exchanges = group.exchanges
        moved_at = time.monotonic()
        asked_at = moved_at - self._poll
        while not self._stopped.wait(self._tick):
            now = time.monotonic()
            if group.exchanges != exchanges:
                exchanges = group.exchanges
                moved_at = now
            if now - moved_at < self._quiet:
                continue
            waits = self._waits()
            if waits and group.is_gone((group.rank + 1) % group.size):  # Each rank looks after the next.
                return self.find_cause()
            if now - asked_at < self._poll:
                continue
            asked_at = now
            try:
                if stall := self._stalls.look(Status(exchanges, self._step(), waits), quiet=now - moved_at):
                    self.announce(f"stall: {stall}")
                if self._store.check(["fault"]):
                    return self._hear()
            except RuntimeError:
                return self._cause or _STORE_LOST
        return None

    def _waits(self) -> bool:
        if (waits := self._group.waits_for_others()) is not None:
            return waits
        file = sys._current_frames()[self._main].f_code.co_filename
        return any(part in file for part in _WAITING_FILES)

    def _stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames()[self._main], limit=12))
