"""Rank-zero saving, with one outcome on all ranks."""

import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from lightning_dpx.checkpoint.entry import Entry
from lightning_dpx.checkpoint.files import exists, root_cause
from lightning_dpx.errors import CheckpointError, warn
from lightning_dpx.strategies.seams.host import after_successful_writes
from lightning_dpx.sync.group import SAVING, Group, remedy_for

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run

TERMINATION_FILE = "sigterm.ckpt"
_PATIENCE = 20.0


def save(run: "Run", checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
    group, guard = run.group, run.guard
    _meet(group)
    resumable = "optimizer_states" in checkpoint and run.fit is not None
    entry = run.fit.progress.entry(checkpoint, group) if resumable and run.fit else Entry.of_weights(run.seeds)
    failure: Exception | None = None
    if group.rank == 0:
        guard.inspect(checkpoint.get("state_dict", {}))
        entry.finite = not guard.bad_keys
        entry.write(checkpoint)
        try:
            _write(run, checkpoint, os.fspath(path), storage_options)
        except Exception as error:
            failure = error
    if cause := group.broadcast("the end of a checkpoint's write", failure and root_cause(failure)):
        raise CheckpointError(
            f"Could not write the checkpoint {path} ({cause}). Check the folder's permissions and free space."
        ) from failure


def _meet(group: Group) -> None:
    """Ranks that wait in a collective of the user's own never answer, and no watchdog runs between Trainer calls."""
    message = f"dpx: rank 0 is waiting for the other ranks to save. {remedy_for([SAVING])}"
    reminder = threading.Timer(_PATIENCE, print, [message], {"file": sys.stderr, "flush": True})
    if group.rank == 0 and group.size > 1:
        reminder.start()
    try:
        group.exchange(SAVING)
    finally:
        reminder.cancel()


def _write(run: "Run", checkpoint: dict[str, Any], path: str, storage_options: Any) -> None:
    if run.group.broken and {} in checkpoint.get("optimizer_states", ()):
        warn(f"Not writing {path}: the optimizer is sharded, and its state went with the rank that failed.")
        return
    if run.guard.protects(path):
        is_there = exists(path)
        outcome = f"{path} is left as it is" if is_there else f"{path} is marked, and older checkpoints are kept"
        warn(
            f"The weights {sorted(run.guard.bad_keys)[:3]} are not finite at step {run.trainer.global_step}: {outcome}."
        )
        if is_there:
            return
    run.strategy.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)
    run.guard.written(path)
    run.last_written = path


def remove(run: "Run", path: str) -> None:
    """Lightning removes the previous checkpoint right after a save, whose write may be under way or may have failed."""
    io, replacement = run.strategy.checkpoint_io, run.last_written
    if run.group.rank != 0 or run.guard.protects(path):
        return
    if replacement == path:
        run.last_written = None

    def remove_if_replaced() -> None:
        # A plugin may keep its files under other names, and then neither path exists.
        if replacement is None or exists(replacement) or not exists(path):
            io.remove_checkpoint(path)

    after_successful_writes(io, remove_if_replaced)


def termination_path(trainer: Any) -> str:
    folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    return os.path.join(folder, TERMINATION_FILE)
