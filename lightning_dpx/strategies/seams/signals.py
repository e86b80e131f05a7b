"""Signal handlers only raise a flag. The ranks agree on it in their next exchange and act between steps."""

from typing import TYPE_CHECKING, Any

from lightning_dpx.strategies.saving import termination_path
from lightning_dpx.strategies.seams import host
from lightning_dpx.supervision.children import TERMINATED
from lightning_dpx.sync.reports import REQUEUE, TERMINATE

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


def install(run: "Run") -> None:
    def raising(flag: int) -> Any:
        def handler(*_: Any) -> None:
            run.signals |= flag

        return handler

    # Lightning's own handlers run collectives, wherever the signal happens to interrupt.
    connector = run.trainer._signal_connector
    run.patches.replace(connector, "_sigterm_notifier_fn", raising(TERMINATE))
    run.patches.replace(connector, "_slurm_sigusr_handler_fn", raising(REQUEUE))


def stop_if_asked(run: "Run") -> None:
    trainer, connector = run.trainer, run.trainer._signal_connector
    if run.agreed & REQUEUE:
        run.agreed, run.signals = run.agreed & ~REQUEUE, run.signals & ~REQUEUE
        requeue_signal = getattr(run.strategy.cluster_environment, "requeue_signal", None)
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
            print(f"\ndpx: got SIGTERM, and saved step {trainer.global_step} to {path}", flush=True)
    run.group.exchange("stopping for SIGTERM")
    raise host.find(run.strategy.namespace, "utilities.exceptions.SIGTERMException")(TERMINATED)
