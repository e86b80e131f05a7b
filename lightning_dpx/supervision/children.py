"""The ranks that this process has started on its node. There is one such set a process, so it is module state."""

import atexit
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil

from lightning_dpx.supervision.deadlines import if_longer_than

# A child's parent may be gone before the child can ask who it was, so the parent's id is handed down.
PARENT_VARIABLE = "DPX_PARENT_PID"
TERMINATED = 128 + signal.SIGTERM
_PR_SET_PDEATHSIG = 1
_GRACE = 6.0
_CLEAN_UP = 8.0

_children: dict[int, "subprocess.Popen[bytes]"] = {}
_owner: int | None = None
_failure: str | None = None
_unwinding = threading.Event()
cause_file: Path | None = None  # Where a spawned rank leaves the cause, for its parent to raise.
connecting = threading.Event()  # While set, even a child that exits cleanly would be waited for in vain.


def is_child() -> bool:
    return PARENT_VARIABLE in os.environ


def die_with_parent() -> None:
    """Make this process end when its parent does, or now if that has already ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if is_child():
        parent = int(os.environ[PARENT_VARIABLE])
        if not psutil.pid_exists(parent) or psutil.Process(parent).status() == psutil.STATUS_ZOMBIE:
            os._exit(1)


def adopt(processes: dict[int, "subprocess.Popen[bytes]"], disconnect: Callable[[], None]) -> None:
    """Watch over ranks that this process has started, and outlive them."""
    global _owner
    if _owner != os.getpid():
        _owner = os.getpid()
        atexit.register(_at_exit, disconnect)
    _children.update(processes)
    threading.Thread(target=_watch, args=(processes,), name="dpx-children", daemon=True).start()


def describe_exit(rank: int, status: int) -> str:
    if status < 0:
        hint = ", as by the kernel when memory runs out" if status == -signal.SIGKILL else ""
        return f"rank {rank} was killed by signal {-status} ({signal.Signals(-status).name}){hint}"
    return f"rank {rank} exited with status {status}"


def first_death() -> str | None:
    """The death most likely to be the cause. A rank that only lost another exits with a status, not by a signal."""
    ended = sorted((status, rank) for rank, child in list(_children.items()) if (status := child.poll()) is not None)
    return describe_exit(ended[0][1], ended[0][0]) if ended else None


def set_outcome(failure: str | None) -> None:
    """Record how a run ended. A failure is repeated at exit, after the other ranks have had their say."""
    global _failure
    _failure = failure
    _unwinding.set() if failure else _unwinding.clear()


def has_failed() -> bool:
    return _failure is not None


def leave_cause(cause: str | None = None) -> None:
    """Write down why a spawned rank has failed, for its parent. The first rank's cause stands."""
    if cause_file is not None and (cause := cause or _failure):
        with contextlib.suppress(OSError), cause_file.open("x") as file:
            file.write(cause)


def _watch(processes: dict[int, "subprocess.Popen[bytes]"]) -> None:
    while any(_children.get(rank) is child for rank, child in processes.items()):
        time.sleep(0.25)
        statuses = [child.poll() for child in processes.values()]
        failed = any(status not in (None, 0, TERMINATED) for status in statuses)
        if failed or (connecting.is_set() and any(status is not None for status in statuses)):
            cause = first_death()
            if cause and not _unwinding.wait(_GRACE) and _children:
                end_job(cause)
            return


def release(patience: float) -> str | None:
    """Wait for the children to end, kill those that do not, and return the first failure."""
    deadline = time.monotonic() + patience
    leaving = dict(_children)
    _children.clear()
    failure = None
    for rank, child in leaving.items():
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(0, deadline - time.monotonic()))
        child.kill()
        if (status := child.wait()) not in (0, TERMINATED):
            failure = failure or describe_exit(rank, status)
    return failure


def _at_exit(disconnect: Callable[[], None]) -> None:
    if _owner != os.getpid() or not _children:
        return
    crashed = _failure is not None or getattr(sys, "last_value", None) is not None
    if not crashed:  # Children that still wait for this rank in a collective must see it go.
        disconnect()
    failure = release(3 if crashed else 3600)
    if _failure is not None:
        print(f"dpx: {_failure}", file=sys.stderr, flush=True)
    elif failure is not None and not crashed:
        end_job(failure)


def ending_job_if_stuck() -> contextlib.AbstractContextManager[None]:
    """Limit the time of the clean-up after a failure, which a GPU in a lost collective could hold up for ever."""
    return if_longer_than(_CLEAN_UP, lambda: end_job(_failure or "a rank failed"))


def end_job(cause: str, *, speak: bool = True) -> NoReturn:
    """End this process and its children from any thread, whatever the main thread is blocked in."""
    release(1)
    for worker in psutil.Process().children(recursive=True):  # Loader workers.
        with contextlib.suppress(psutil.Error):
            worker.kill()
    sys.stdout.flush()
    leave_cause(cause)
    if speak and cause_file is None:
        sys.stderr.write(f"\ndpx: {cause}\n")
        sys.stderr.flush()
    os._exit(1)
