"""Put the seams in place for one run."""

from typing import TYPE_CHECKING

from lightning_dpx.strategies.seams import evaluation, loading, prediction, signals, training

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


def before_setup(run: "Run") -> None:
    """Call before the Trainer's own set-up."""
    loading.install(run)
    signals.install(run)


def for_module(run: "Run") -> None:
    """Call once the module and all callbacks are known."""
    run.logs.install()
    evaluation.install(run)
    prediction.install(run)
    if run.trains:
        training.install(run)
