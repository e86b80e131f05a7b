"""Allow our strategies on a Mac's one GPU, where Lightning refuses every parallel strategy."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module

from lightning_dpx.adapter.strategy_base import AdaptedStrategy
from lightning_dpx.patching import attributes_set


def allow_on_mps(namespace: str, names: list[str]) -> None:
    """Call before a Trainer is made. Other strategies are refused as before, and other machines see no change."""
    module = import_module(f"{namespace}.trainer.connectors.accelerator_connector")
    if not module.MPSAccelerator.is_available():
        return
    connector = module._AcceleratorConnector
    check: Callable[..., None] = connector._check_config_and_set_final_flags
    without_mps = type("MPSAccelerator", (module.MPSAccelerator,), {"is_available": staticmethod(bool)})

    @wraps(check)
    def lenient_with_ours(self: object, *, strategy: object, **settings: object) -> None:
        is_ours = isinstance(strategy, AdaptedStrategy) or strategy in names
        with attributes_set(module, {"MPSAccelerator": without_mps} if is_ours else {}):
            check(self, strategy=strategy, **settings)

    connector._check_config_and_set_final_flags = lenient_with_ours
