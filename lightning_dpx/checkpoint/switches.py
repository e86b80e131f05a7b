"""What fine-tuning switches on and off in a model, and no ``state_dict`` holds."""

from collections.abc import Mapping

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def _owners(module: nn.Module) -> dict[str, tuple[object, str]]:
    owners: dict[str, tuple[object, str]] = {}
    for name, parameter in module.named_parameters():
        owners[f"{name}.requires_grad"] = (parameter, "requires_grad")
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm):
            owners[f"{name}.track_running_stats"] = (layer, "track_running_stats")
    return owners


def read_switches(module: nn.Module) -> dict[str, bool]:
    return {name: getattr(owner, attribute) for name, (owner, attribute) in _owners(module).items()}


def changed_switches(module: nn.Module, at_start: Mapping[str, bool]) -> dict[str, bool]:
    """The switches that the run has changed. Only those are saved, so a script may freeze other layers and resume."""
    return {name: value for name, value in read_switches(module).items() if at_start.get(name) != value}


def set_switches(module: nn.Module, switches: Mapping[str, bool]) -> None:
    for name, (owner, attribute) in _owners(module).items():
        if name in switches:
            setattr(owner, attribute, switches[name])
