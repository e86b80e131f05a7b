"""Signal handlers only raise a flag. The ranks agree on it in their next exchange and act between steps."""

from typing import TYPE_CHECKING, Any

from lightning_dpx.errors import say
from lightning_dpx.patching import Patches
from lightning_dpx.strategies.saving import termination_path
from lightning_dpx.strategies.seams import host
from lightning_dpx.supervision.children import TERMINATED
from lightning_dpx.sync.reports import REQUEUE, TERMINATE

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


def install(run: "Run") -> None:
    def terminate(*_: Any) -> None:
        run.signals |= TERMINATE

    def requeue(*_: Any) -> None:
        run.requeue_signals += 1

    # Lightning's own handlers run collectives, wherever the signal happens to interrupt.
    connector = run.trainer._signal_connector
    run.patches.replace(connector, "_sigterm_notifier_fn", terminate)
    run.patches.replace(connector, "_slurm_sigusr_handler_fn", requeue)


def stop_if_asked(run: "Run") -> None:
    trainer, connector = run.trainer, run.trainer._signal_connector
    if not run.agreed or run.progress.validation_weights.are_out_of_reach():
        return
    if run.agreed & REQUEUE:
        run.agreed &= ~REQUEUE
        run.requeues += 1
        requeue_signal = getattr(run.strategy.cluster_environment, "requeue_signal", None)
        with Patches() as patches:  # SLURM ends the job at once, so an asynchronous write must be done by then.
            patches.after(trainer, "save_checkpoint", run.strategy.checkpoint_io.teardown)
            type(connector)._slurm_sigusr_handler_fn(connector, requeue_signal, None)
    if not run.agreed & TERMINATE:
        return
    connector.received_sigterm = True
    if run.trains:
        path = termination_path(trainer)
        trainer.save_checkpoint(path, weights_only=False)
        for callback in trainer.checkpoint_callbacks:  # So that ckpt_path="last" finds this place too.
            if getattr(callback, "save_last", None) is True:
                callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
        run.strategy.checkpoint_io.teardown()  # Waits for an asynchronous write.
        if run.group.rank == 0:
            say(f"dpx: got SIGTERM, and saved step {trainer.global_step} to {path}")
    run.group.exchange("stopping for SIGTERM")
    raise host.find(run.strategy.namespace, "utilities.exceptions.SIGTERMException")(TERMINATED)
