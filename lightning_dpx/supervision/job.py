"""This process's connection to the other ranks, and what happens to it when one of them fails."""

import atexit
import gc
import itertools
import os
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lightning_dpx.comm.processes import PeerLostError, ProcessGroup
from lightning_dpx.errors import ConfigurationError, RankFailedError, add_note
from lightning_dpx.supervision import children
from lightning_dpx.supervision.roll_call import check_in, reporting_missing_ranks
from lightning_dpx.supervision.watchdog import Watchdog

# Every rank counts alike, so the numbers name the same connection or run on all of them.
_connections = itertools.count()
_runs = itertools.count()
_groups: list[tuple["weakref.ref[object]", ProcessGroup]] = []  # Each strategy's, kept between its calls too.


def connect(backend: str, rank: int, size: int, device: torch.device, timeout: timedelta) -> bool:
    """Start torch's default process group from MASTER_ADDR and MASTER_PORT. False if there is one already."""
    if dist.is_initialized():
        if dist.get_world_size() != size:
            raise ConfigurationError(
                f"This Trainer is set up for {size} processes, and the process group that is already running has "
                f"{dist.get_world_size()}. Each rank would get the wrong share of the data. Use one device count in a "
                "script, or dpx_ddp_spawn, which starts new processes for each call. To evaluate on one rank alone, "
                'use Trainer(strategy="auto", devices=1).'
            )
        return False
    device_id = device if device.type == "cuda" else None
    start = partial(dist.init_process_group, backend, timeout=timeout, world_size=size, rank=rank, device_id=device_id)
    if size == 1:
        start(store=dist.HashStore())
    else:
        children.connecting.set()
        # torchrun's store outlives a restart, and the dead workers' addresses in it would be dialled again.
        prefix = f"dpx/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_connections)}"
        with reporting_missing_ranks(prefix, rank, size):
            store = dist.PrefixStore(prefix, next(dist.rendezvous("env://", rank, size, timeout=timeout))[0])
            check_in(store, rank)
            start(store=store)
    children.connecting.clear()
    atexit.register(_disconnect_cleanly)
    return True


def new_group(owner: object, device: torch.device, timeout: timedelta) -> ProcessGroup:
    """A fresh group for one Trainer call, since a failed call may have left collectives open in the last."""
    if _groups:
        _groups[-1][1].barrier("the start of the next Trainer call")  # A rank that is elsewhere gets an error.
    if any(other() is not owner for other, _ in _groups):
        gc.collect()  # So that all ranks find the same strategies gone.
    for other, group in list(_groups):
        if other() is None or other() is owner:
            group.close()
    _groups[:] = [(other, group) for other, group in _groups if not group.broken]
    _groups.append((weakref.ref(owner), ProcessGroup(device, timeout)))
    return _groups[-1][1]


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _disconnect_cleanly() -> None:
    if not children.has_failed():  # After a failure, collectives may be open, and this would wait for them.
        disconnect()


def start_anew() -> None:
    """Forget the last job of a sweep. The next job's ranks are new processes, which count from 0."""
    global _connections, _runs
    disconnect()
    _connections = itertools.count()
    _runs = itertools.count()


@contextmanager
def supervised(
    group: ProcessGroup,
    stall_timeout: float,
    step: Callable[[], int | None],
    is_orderly: Callable[[BaseException], bool],
) -> Iterator[None]:
    """Make a failure on any rank a prompt error on all. ``is_orderly`` knows exits that all ranks take together."""
    # A client of its own, because a store's client serves one call at a time.
    shared: Any = dist.distributed_c10d._get_default_store()
    store = dist.PrefixStore(f"dpx/run/{next(_runs)}", shared.clone())
    watchdog = Watchdog(store, group.rank, group.size, stall_timeout, lambda: (group.exchanges, step(), group.waiting))
    children.set_outcome(None)
    try:
        yield
    except BaseException as error:
        if is_orderly(error):
            raise
        if isinstance(error, PeerLostError) or _is_connection_error(error):
            group.broken = True
            cause = watchdog.find_cause(getattr(error, "last_words", None))
            children.set_outcome(cause.splitlines()[-1])
            raise RankFailedError(f"{getattr(error, 'doing', 'Another rank failed.')}\n{cause}") from None
        at = "" if step() is None else f" at step {step()}"
        message = " ".join(str(error).strip().splitlines()[-1:])  # A worker's error ends with the one it wraps.
        summary = f"rank {group.rank} failed{at}: {type(error).__name__}: {message}"
        children.set_outcome(summary)
        watchdog.announce("".join(traceback.format_exception(error)) + summary)
        add_note(error, summary)
        group.abandon(summary, patience=2)
        raise
    finally:
        watchdog.stop()


def _is_connection_error(error: BaseException) -> bool:
    """Whether a collective of Lightning's or the user's own has lost its peer."""
    return isinstance(error, RuntimeError) and "gloo" in str(error) and "onnection" in str(error)
