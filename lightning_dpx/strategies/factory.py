"""Make a strategy from plain values, as configs give them."""

from importlib import import_module
from typing import Any

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.strategies.ddp import NAMES

# The module that has the strategies of each import namespace.
BINDINGS = {
    "lightning.pytorch": "lightning_dpx.strategies.bindings",
    "pytorch_lightning": "lightning_dpx.pytorch_lightning",
}


def make_strategy(name: str, namespace: str = "lightning.pytorch", **options: object) -> Any:
    if namespace not in BINDINGS:
        raise ConfigurationError(f"namespace={namespace!r} is not valid. Pass one of {', '.join(BINDINGS)}.")
    start_methods = {known: method for method, known in NAMES.items()}
    bindings = import_module(BINDINGS[namespace])
    if name == "dpx_dp":
        return bindings.DPXDataParallelStrategy(**options)
    if name not in start_methods:
        raise ConfigurationError(f"name={name!r} is not a strategy. Pass one of {', '.join(start_methods)}, dpx_dp.")
    return bindings.DPXDDPStrategy(start_method=start_methods[name], **options)
