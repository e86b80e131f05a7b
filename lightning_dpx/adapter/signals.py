"""Signal handlers only raise a flag. The ranks agree on it in their next exchange, and act between steps."""

import os
from dataclasses import dataclass

from lightning_dpx.adapter.averaging import ValidationWeights
from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.namespace import callbacks_of, find
from lightning_dpx.adapter.writers import wait_for_writes
from lightning_dpx.comm.group import Group
from lightning_dpx.errors import say
from lightning_dpx.patching import Patches
from lightning_dpx.supervision.children import TERMINATED
from lightning_dpx.sync.report import REQUEUE, STOP, TERMINATE


@dataclass(eq=False)
class Signals:
    """The requests to stop, requeue or terminate: those of this rank, and those that all ranks have agreed on."""

    _trainer: Trainer
    _group: Group
    _validation_weights: ValidationWeights
    _got_sigterm: bool = False
    _requeue_signals: int = 0  # That this rank has got. Another rank may have got the same one earlier.
    _requeues: int = 0
    _agreed: int = 0  # Flags that all ranks know of.

    def on_sigterm(self, *_: object) -> None:
        self._got_sigterm = True

    def on_requeue_signal(self, *_: object) -> None:
        self._requeue_signals += 1

    def flags(self) -> int:
        """The flags that this rank has raised."""
        wants_requeue = self._requeue_signals > self._requeues
        return TERMINATE * self._got_sigterm | STOP * bool(self._trainer.should_stop) | REQUEUE * wants_requeue

    def obey(self, flags: int) -> None:
        """Take in the flags of all ranks."""
        self._agreed |= flags & ~STOP
        if flags & STOP:
            self._trainer.should_stop = True

    def stop_if_asked(self) -> None:
        if not self._agreed or self._validation_weights.are_out_of_reach():
            return
        if self._agreed & REQUEUE:
            self._requeue()
        if self._agreed & TERMINATE:
            self._terminate()

    def _requeue(self) -> None:
        trainer = self._trainer
        connector = trainer._signal_connector
        self._agreed &= ~REQUEUE
        self._requeues += 1
        signum = getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", 0)
        with Patches() as patches:  # SLURM ends the job at once, so an asynchronous write must be done by then.
            patches.after(trainer, "save_checkpoint", lambda: wait_for_writes(trainer.strategy.checkpoint_io))
            type(connector)._slurm_sigusr_handler_fn(connector, signum, None)  # type: ignore[arg-type]

    def _terminate(self) -> None:
        trainer = self._trainer
        trainer._signal_connector.received_sigterm = True
        if trainer.state.fn == "fit":
            folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
            path = os.path.join(folder, "sigterm.ckpt")
            trainer.save_checkpoint(path, weights_only=False)
            for callback in callbacks_of(trainer, "ModelCheckpoint"):  # So that ckpt_path="last" finds this place too.
                if callback.save_last is True:
                    callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
            wait_for_writes(trainer.strategy.checkpoint_io)
            if self._group.rank == 0:
                say(f"dpx: got SIGTERM, and saved step {trainer.global_step} to {path}")
        self._group.barrier("stopping for SIGTERM")
        raise find(trainer, "utilities.exceptions.SIGTERMException")(TERMINATED)
