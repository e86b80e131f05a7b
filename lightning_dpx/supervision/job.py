"""This process's connection to the other ranks, and what happens to it when one of them fails."""

import atexit
import gc
import itertools
import os
import tempfile
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_dpx.comm.control import PeerLostError, is_connection_error
from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.errors import ConfigurationError, RankFailedError, add_note
from lightning_dpx.supervision import children
from lightning_dpx.supervision.rendezvous import choose_interface, explaining_gloo, joined_store
from lightning_dpx.supervision.watchdog import Watchdog

_names = itertools.count()  # Every rank counts alike, so a number names the same part of the store on all of them.
_groups: list[tuple["weakref.ref[object]", ProcessGroup]] = []  # Each strategy's, kept between its calls too.


def _is_connected(size: int) -> bool:
    if dist.is_initialized() and dist.get_world_size() != size:
        raise ConfigurationError(
            f"This Trainer is set up for {size} processes, and the process group that is already running has "
            f"{dist.get_world_size()}. Each rank would get the wrong share of the data. Use one device count in a "
            "script, or dpx_ddp_spawn, which starts new processes for each call. To evaluate on one rank alone, "
            'use Trainer(strategy="auto", devices=1).'
        )
    return dist.is_initialized()


@contextmanager
def connected_alone(backend: str) -> Iterator[None]:
    """A process group of one, only for user code that asks torch for its rank."""
    if _is_connected(1):
        yield
        return
    if backend == "nccl" and not dist.is_nccl_available():  # As on Windows.
        backend = "gloo"
    with tempfile.TemporaryDirectory(prefix="dpx-", ignore_cleanup_errors=True) as folder:
        store = dist.FileStore(os.path.join(folder, "store"), 1)  # Windows has no HashStore.
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        del store
        try:
            yield
        finally:
            disconnect()


def connect(backend: str, rank: int, size: int, device: torch.device, timeout: timedelta) -> bool:
    """Start torch's default process group from MASTER_ADDR and MASTER_PORT. False if there is one already."""
    global _names
    if _is_connected(size):
        return False
    _names = itertools.count()
    device_id = device if device.type == "cuda" else None
    children.connecting.set()
    with joined_store(rank, size, timeout) as store, explaining_gloo():
        choose_interface(store, rank, size)
        dist.init_process_group(backend, store=store, timeout=timeout, world_size=size, rank=rank, device_id=device_id)
    children.connecting.clear()
    atexit.register(_disconnect_cleanly)
    return True


def _next_store(*, own_client: bool = False) -> dist.Store:
    shared: Any = dist.distributed_c10d._get_default_store()
    return dist.PrefixStore(f"dpx/{next(_names)}", shared.clone() if own_client else shared)


def new_group(owner: object, device: torch.device, timeout: timedelta) -> ProcessGroup:
    """A fresh group for one Trainer call, since a failed call may have left collectives open in the last."""
    if _groups:
        _groups[-1][1].barrier("the start of the next Trainer call")  # A rank that is elsewhere gets an error.
    if any(other() is not owner for other, _ in _groups):
        gc.collect()  # So that all ranks find the same strategies gone.
    for other, group in list(_groups):
        if other() is None or other() is owner or group.broken:
            group.close()
    _groups[:] = [(other, group) for other, group in _groups if not group.broken]
    store = _next_store()
    choose_interface(store, dist.get_rank(), dist.get_world_size())  # The user may have made the connection.
    with explaining_gloo():
        _groups.append((weakref.ref(owner), ProcessGroup(store, device, timeout)))
    return _groups[-1][1]


def disconnect() -> None:
    while _groups:
        _groups.pop()[1].close()
    if dist.is_initialized():
        dist.destroy_process_group()


def _disconnect_cleanly() -> None:
    if not children.has_failed():  # After a failure, collectives may be open, and this would wait for them.
        disconnect()


@contextmanager
def supervised(
    group: ProcessGroup,
    stall_timeout: float,
    step: Callable[[], int | None],
    is_orderly: Callable[[BaseException], bool],
) -> Iterator[None]:
    """Make a failure on any rank a prompt error on all. ``is_orderly`` knows exits that all ranks take together."""
    watchdog = Watchdog(_next_store(own_client=True), group, stall_timeout, step)  # A client serves one call at a time.
    children.set_outcome(None)
    # All ranks leave together: the store ends with rank 0, and a watchdog that was awake would take that for a fault.
    try:
        try:
            yield
        except BaseException as error:
            if is_orderly(error):
                group.barrier("leaving the Trainer's call")
            raise
        group.barrier("leaving the Trainer's call")
    except BaseException as error:
        if is_orderly(error):
            raise
        watchdog.stop()
        failure = _share_cause(error, group, watchdog, step())
        with children.ending_job_if_stuck():
            group.free_gpu()
        watchdog.keep_store_until_all_have_heard()
        if failure is not None:
            raise failure from None
        raise
    finally:
        watchdog.stop()


def _share_cause(error: BaseException, group: ProcessGroup, watchdog: Watchdog, step: int | None) -> Exception | None:
    """Learn why another rank has failed, and give the error that says so, or tell the others why this one has."""
    if isinstance(error, PeerLostError) or is_connection_error(error):
        group.broken = True
        cause = watchdog.find_cause(getattr(error, "known_cause", None))
        children.set_outcome(cause.splitlines()[-1])
        return RankFailedError(f"{getattr(error, 'doing', 'Another rank failed.')}\n{cause}")
    at = "" if step is None else f" at step {step}"
    message = " ".join(str(error).strip().splitlines()[-1:])  # A worker's error ends with the one it wraps.
    summary = f"rank {group.rank} failed{at}: {type(error).__name__}: {message}"
    children.set_outcome(summary)
    watchdog.announce("".join(traceback.format_exception(error)) + summary)
    add_note(error, summary)
    group.abandon(patience=2)
    return None
