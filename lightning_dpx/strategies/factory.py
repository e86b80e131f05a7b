"""Make a strategy from plain values, as configs give them."""

from typing import Any

from lightning_dpx import pytorch_lightning
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.strategies import bindings
from lightning_dpx.strategies.ddp import NAMES

_BINDINGS: dict[str, Any] = {"lightning.pytorch": bindings, "pytorch_lightning": pytorch_lightning}


def namespace_of(module: object) -> str:
    """The import namespace that a LightningModule or LightningDataModule was written in."""
    for namespace in _BINDINGS:
        if any(cls.__module__.startswith(f"{namespace}.core.") for cls in type(module).__mro__):
            return namespace
    raise ConfigurationError(f"Expected a LightningModule, and got a {type(module).__name__}.")


def make_strategy(name: str, namespace: str = "lightning.pytorch", **options: Any) -> Any:
    if namespace not in _BINDINGS:
        raise ConfigurationError(f"namespace={namespace!r} is not valid. Pass one of {', '.join(_BINDINGS)}.")
    start_methods = {known: method for method, known in NAMES.items()}
    if name == "dpx_dp":
        return _BINDINGS[namespace].DPXDataParallelStrategy(**options)
    if name not in start_methods:
        raise ConfigurationError(f"name={name!r} is not a strategy. Pass one of {', '.join(start_methods)}, dpx_dp.")
    return _BINDINGS[namespace].DPXDDPStrategy(start_method=start_methods[name], **options)
