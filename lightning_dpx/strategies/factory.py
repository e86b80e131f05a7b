"""The strategies by name: in Lightning's registry, and from plain values as configs give them."""

from importlib import import_module
from typing import Any

from lightning_dpx.adapter.strategy_base import allow_on_mps
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.strategies.base import SameRun
from lightning_dpx.strategies.ddp import NAMES

# The module that has the strategies of each import namespace.
BINDINGS = {
    "lightning.pytorch": "lightning_dpx.strategies.bindings",
    "pytorch_lightning": "lightning_dpx.pytorch_lightning",
}
_ALL_NAMES = [*NAMES.values(), "dpx_dp", "dpx_fsdp"]


def make_strategy(name: str, namespace: str = "lightning.pytorch", **options: object) -> Any:
    """The strategy of this name, for a Trainer of ``namespace``."""
    if namespace not in BINDINGS:
        raise ConfigurationError(f"namespace={namespace!r} is not valid. Pass one of {', '.join(BINDINGS)}.")
    start_methods = {known: method for method, known in NAMES.items()}
    bindings = import_module(BINDINGS[namespace])
    if name == "dpx_dp":
        return bindings.DPXDataParallelStrategy(**options)
    if name == "dpx_fsdp":
        return bindings.DPXFSDPStrategy(**options)
    if name not in start_methods:
        raise ConfigurationError(f"name={name!r} is not a strategy. Pass one of {', '.join(_ALL_NAMES)}.")
    return bindings.DPXDDPStrategy(start_method=start_methods[name], **options)


def register(registry: Any, ddp: type[SameRun], dp: type[SameRun], fsdp: type[SameRun]) -> None:
    """Add one namespace's classes to its strategy registry."""
    allow_on_mps(ddp.namespace, _ALL_NAMES)
    for start_method, name in NAMES.items():
        description = f"The same run on any number of devices, in processes started by {start_method}"
        registry.register(name, ddp, description=description, override=True, start_method=start_method)
    registry.register("dpx_dp", dp, description="The same run on any number of devices, in threads", override=True)
    registry.register("dpx_fsdp", fsdp, description="The same run, with a sharded model", override=True)
