"""Find things in whichever of ``lightning.pytorch`` and ``pytorch_lightning`` is running.

The package is typed against the first, whose classes are those of the second under other names.
"""

import importlib
from typing import Any

from lightning_dpx.adapter.lightning_types import Callback, Trainer
from lightning_dpx.errors import ConfigurationError

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def namespace_of(thing: object) -> str:
    """The namespace that a LightningModule, LightningDataModule or Trainer was written in."""
    modules = [cls.__module__ for cls in type(thing).__mro__]
    for namespace in NAMESPACES:
        if any(module.startswith((f"{namespace}.core.", f"{namespace}.trainer.")) for module in modules):
            return namespace
    raise ConfigurationError(f"Expected a LightningModule, and got a {type(thing).__name__}.")


def find(where: str | Trainer, name: str) -> Any:
    """``find("pytorch_lightning", "callbacks.Timer")``, or the same in a Trainer's namespace."""
    namespace = where if isinstance(where, str) else namespace_of(where)
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"{namespace}.{module}"), attribute)


def all_callbacks(trainer: Trainer) -> list[Callback]:
    """The Trainer's callbacks, an attribute that its class does not declare."""
    return vars(trainer)["callbacks"]


def callbacks_of(trainer: Trainer, *names: str) -> list[Any]:
    """The Trainer's callbacks of these classes of Lightning's. An older version may lack one."""
    classes = importlib.import_module(f"{namespace_of(trainer)}.callbacks")
    known = tuple(getattr(classes, name) for name in names if hasattr(classes, name))
    return [callback for callback in all_callbacks(trainer) if isinstance(callback, known)]


def is_orderly_exit(error: BaseException) -> bool:
    """Whether all ranks leave the run together: after a SIGTERM's checkpoint, or at the end of Lightning's Tuner."""
    return type(error).__name__ in ("SIGTERMException", "_TunerExitException")


def set_hyperparameter(trainer: Trainer, name: str, value: object) -> None:
    """Set a value on the module, its hparams or the datamodule: wherever Lightning's Tuner would find it."""
    find(trainer, "utilities.parsing.lightning_setattr")(trainer.lightning_module, name, value)
