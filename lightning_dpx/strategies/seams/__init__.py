"""The access to Lightning's private loops and connectors. tests/test_seams.py pins what is relied on here.

Methods are replaced on the objects of one Trainer, for the length of one call, and never on a class.
"""

from typing import TYPE_CHECKING

from lightning_dpx.strategies.seams import evaluation, loading, prediction, signals, training

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


def install(run: "Run") -> None:
    """Call before the Trainer's own set-up."""
    loading.install(run)
    signals.install(run)


def install_for_module(run: "Run") -> None:
    """Call once the module and all callbacks are known."""
    run.logs.install()
    evaluation.install(run)
    prediction.install(run)
    if run.trains:
        training.install(run)
