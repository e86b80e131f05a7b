"""What a run changes in a model and no ``state_dict`` brings back: fine-tuning's switches, and pruning masks.

Lightning's pruning callback folds the masks into the saved weights, so a resumed run would let pruned weights regrow.
"""

from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import prune

# The masked weight is as the last forward left it, which is what the next round of pruning goes by.
_PARTS = ("_orig", "_mask", "")


def _switches(module: nn.Module) -> Iterator[tuple[str, object, str]]:
    for name, parameter in module.named_parameters():
        yield f"{name}.requires_grad", parameter, "requires_grad"
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm):
            yield f"{name}.track_running_stats", layer, "track_running_stats"


def read_switches(module: nn.Module) -> dict[str, bool]:
    return {name: getattr(owner, attribute) for name, owner, attribute in _switches(module)}


def changed_switches(module: nn.Module, at_start: Mapping[str, bool]) -> dict[str, bool]:
    """The switches that the run has changed. Only those are saved, so a script may freeze other layers and resume."""
    return {name: value for name, value in read_switches(module).items() if at_start.get(name) != value}


def set_switches(module: nn.Module, switches: Mapping[str, bool]) -> None:
    for name, owner, attribute in _switches(module):
        if name in switches:
            setattr(owner, attribute, switches[name])


def pruned_names(module: nn.Module) -> set[str]:
    masked = {name.removesuffix("_mask") for name, _ in module.named_buffers() if name.endswith("_mask")}
    return masked & {name.removesuffix("_orig") for name, _ in module.named_parameters() if name.endswith("_orig")}


def pruning_state(module: nn.Module, names: Collection[str]) -> dict[str, list[Tensor]]:
    return {name: [attrgetter(name + part)(module).detach() for part in _PARTS] for name in sorted(names)}


def with_plain_keys(weights: Mapping[str, object], names: Collection[str]) -> Mapping[str, Any]:
    """A ``state_dict`` that the model can load before it is pruned again."""
    renamed = [name for name in names if f"{name}_orig" in weights]
    if not renamed:
        return weights
    plain = dict(weights)
    for name in renamed:
        plain[name] = plain.pop(f"{name}_orig")
        del plain[f"{name}_mask"]
    return plain


@torch.no_grad()
def prune_again(module: nn.Module, state: Mapping[str, list[Tensor]]) -> None:
    """Put the saved masks back. Call it once the optimizers are made: pruning reorders a layer's parameters."""
    for name in state.keys() - pruned_names(module):
        path, _, attribute = name.rpartition(".")
        layer = module.get_submodule(path)
        original, mask, masked = state[name]
        parameter = getattr(layer, attribute)
        parameter.copy_(original)
        prune.custom_from_mask(layer, attribute, mask.to(parameter.device))
        setattr(layer, attribute, masked.to(parameter))
