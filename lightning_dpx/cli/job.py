"""Build the objects that a checked config describes."""

import importlib
from typing import Any

from hydra.utils import get_class, instantiate
from omegaconf import DictConfig

from lightning_dpx.adapter.namespace import namespace_of
from lightning_dpx.cli.settings import from_other_groups
from lightning_dpx.errors import ConfigurationError


def _as_list(key: str, value: object, kind: type) -> list[object]:
    """The objects of a setting that may be one object, a list, or a mapping by name, as config groups give it."""
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
    for item in items:
        if not isinstance(item, kind | None):
            raise ConfigurationError(f"{key} has {item!r}, which is no {kind.__name__} of Lightning. Give a _target_.")
    return [item for item in items if item is not None]


class Job:
    """The strategy, model and data of a config that has been through ``prepare``, and the arguments for its Trainer."""

    def __init__(self, config: DictConfig) -> None:
        self.config = config
        self.strategy = instantiate(config.strategy)
        self.lightning = importlib.import_module(config.strategy.namespace)
        if config.seed is not None:
            self.lightning.seed_everything(config.seed, verbose=False)
        self.model = instantiate(config.model, _convert_="all")
        if (own := namespace_of(self.model)) != config.strategy.namespace:
            raise ConfigurationError(f"{type(self.model).__name__} is written in {own}. Pass strategy.namespace={own}.")
        self.data = instantiate(config.data, _convert_="all") if config.data else None
        elsewhere = ("_target_", *from_other_groups(config))
        given = {name: value for name, value in config.trainer.items() if name not in elsewhere}
        self.settings = instantiate(given, _convert_="all")  # Without those that hardware and strategy decide.
        for name, kind in (("callbacks", self.lightning.Callback), ("logger", self.lightning.loggers.Logger)):
            if not isinstance(self.settings.get(name), bool | None):
                self.settings[name] = _as_list(f"trainer.{name}", self.settings[name], kind)

    def trainer(self, **settings: object) -> Any:
        """The config's Trainer class, built with these arguments."""
        target = self.config.trainer.get("_target_")
        try:
            return (self.lightning.Trainer if target is None else get_class(target))(**settings)
        except Exception as error:  # Lightning has error types of its own, and all mean a bad setting here.
            raise ConfigurationError(f"The trainer's settings are not valid: {error}") from error
