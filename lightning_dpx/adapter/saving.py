"""Rank-zero saving, with one outcome on all ranks."""

import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field

from torch.utils._pytree import tree_leaves

from lightning_dpx.adapter.fit_entry import FitEntry
from lightning_dpx.adapter.hooks import overrides
from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.writers import after_successful_writes
from lightning_dpx.call_seeds import Seeds
from lightning_dpx.checkpoint.entry import TENSORS_KEY, Checkpoint, Entry
from lightning_dpx.checkpoint.files import PathLike, exists, root_cause
from lightning_dpx.checkpoint.finite import FiniteGuard
from lightning_dpx.comm.group import SAVING, Group, remedy_for
from lightning_dpx.errors import CheckpointError, say, warn
from lightning_dpx.optim.sharding import is_sharded
from lightning_dpx.patching import Patches
from lightning_dpx.shards import gathered_to_host, is_shard
from lightning_dpx.supervision.deadlines import if_longer_than

_PATIENCE = 20.0


@dataclass(eq=False)
class Saver:
    """Writes and removes checkpoints from rank 0, with our entry in them, and protects the last finite one."""

    _trainer: Trainer
    _group: Group
    _seeds: Seeds
    _fit: FitEntry | None  # Of the strategy's latest fit, which may be this call.
    guard: FiniteGuard = field(default_factory=lambda: FiniteGuard({}))
    _last_written: str | None = None  # On rank 0.
    _to_save_again: dict[str, object] | None = None  # Paths and storage options, while a validation ends.

    def guard_weights(self) -> None:
        """Call before training, to tell infinities by design from divergence."""
        if self._group.rank == 0:
            self.guard = FiniteGuard(self._trainer.lightning_module.state_dict())

    def save_again_after_validation(self, patches: Patches) -> None:
        """Write a validation's checkpoints again after the module's ``on_validation_end``, which may change a rate.

        Lightning saves before that hook, and the hook may read the file or its path, so the first save stays too.
        """
        module = self._trainer.lightning_module

        def collect() -> None:
            self._to_save_again = {}

        def save_again() -> None:
            paths, self._to_save_again = self._to_save_again or {}, None
            for path, storage_options in paths.items():
                self._trainer.save_checkpoint(path, weights_only=False, storage_options=storage_options)

        if overrides(module, "on_validation_end"):
            patches.after(module, "on_validation_epoch_end", collect)
            patches.after(module, "on_validation_end", save_again)

    def save(self, checkpoint: Checkpoint, path: PathLike, storage_options: object) -> None:
        self._meet()
        if self._group.broken and any(map(is_shard, tree_leaves(checkpoint))):
            if self._group.rank == 0:
                warn(f"Not writing {path}: the model is sharded, and the other ranks have failed or gone.")
            return
        entry = Entry.of_weights(self._seeds)
        if self._fit is not None and "optimizer_states" in checkpoint:
            entry, tensors = self._fit.gather(self._group)
            if needed := {name: value for name, value in tensors.items() if value}:
                checkpoint[TENSORS_KEY] = needed
            if self._to_save_again is not None:
                self._to_save_again[os.fspath(path)] = storage_options
                entry.whole = False

        failure: Exception | None = None
        if self._group.rank == 0:
            checkpoint = gathered_to_host(checkpoint, {})  # The other ranks give their rows from the broadcast below.
            self.guard.inspect(checkpoint.get("state_dict", {}))
            entry.finite = not self.guard.bad_keys
            entry.write(checkpoint)
            try:
                self._write(checkpoint, os.fspath(path), storage_options)
            except Exception as error:
                failure = error
        own_cause = None if failure is None else root_cause(failure)
        if cause := self._group.broadcast("the end of a checkpoint's write", own_cause):
            raise CheckpointError(
                f"Could not write the checkpoint {path} ({cause}). Check the folder's permissions and free space."
            ) from failure

    def _meet(self) -> None:
        """Wait for all ranks, and say so if that is slow: no watchdog runs between Trainer calls."""
        message = f"dpx: rank 0 is waiting for the other ranks to save. {remedy_for([SAVING])}"
        reminds = self._group.rank == 0 and self._group.size > 1
        with if_longer_than(_PATIENCE, lambda: say(message, sys.stderr)) if reminds else nullcontext():
            self._group.barrier(SAVING)

    def _write(self, checkpoint: Checkpoint, path: str, storage_options: object) -> None:
        if self._group.broken and any(map(is_sharded, self._trainer.optimizers)):  # Its weights may lack a shard too.
            warn(f"Not writing {path}: the optimizer is sharded, and its state went with the rank that failed.")
            return
        if self._group.has_spoiled_weights:
            warn(f"Not writing {path}: a rank failed while gradients were exchanged, which has spoiled the weights.")
            return
        if self.guard.protects(path):
            names = sorted(self.guard.bad_keys)[:3]
            problem = f"The weights {names} are not finite at step {self._trainer.global_step}"
            if exists(path):
                warn(f"{problem}: {path} is left as it is.")
                return
            warn(f"{problem}: {path} is marked, and older checkpoints are kept.")
        self._trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)
        self.guard.written(path)
        self._last_written = path

    def remove(self, path: str) -> None:
        """Remove an older checkpoint, once the write that replaces it has succeeded."""
        if self._to_save_again:
            self._to_save_again.pop(path, None)
        if self._group.rank != 0 or self.guard.protects(path):
            return
        io = self._trainer.strategy.checkpoint_io
        replacement = self._last_written
        if replacement == path:
            self._last_written = None

        def remove_if_replaced() -> None:
            # A plugin may keep its files under other names, and then neither path exists.
            if replacement is None or exists(replacement) or not exists(path):
                io.remove_checkpoint(path)

        after_successful_writes(io, remove_if_replaced)
