"""The masks that ``torch.nn.utils.prune`` has put on a model during a run.

Lightning's pruning callback folds them into the saved weights, so that a resumed run would let pruned weights regrow.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

# The masked weight is as the last forward left it, which is what the next round of pruning goes by.
_PARTS = ("_orig", "_mask", "")


def pruned_names(module: nn.Module) -> set[str]:
    masked = {name.removesuffix("_mask") for name, _ in module.named_buffers() if name.endswith("_mask")}
    return masked & {name.removesuffix("_orig") for name, _ in module.named_parameters() if name.endswith("_orig")}


def _owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute


def pruning_state(module: nn.Module, names: Collection[str]) -> dict[str, list[Tensor]]:
    state = {}
    for name in sorted(names):
        layer, attribute = _owner(module, name)
        state[name] = [getattr(layer, attribute + part).detach() for part in _PARTS]
    return state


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
        layer, attribute = _owner(module, name)
        original, mask, masked = state[name]
        parameter = getattr(layer, attribute)
        parameter.copy_(original)
        prune.custom_from_mask(layer, attribute, mask.to(parameter.device))
        setattr(layer, attribute, masked.to(parameter))
