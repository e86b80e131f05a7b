"""Look for a call's replay before torch looks for ``__torch_function__``, which takes longer than a small operation.

A lookup has checked the class of each argument. Any call without a replay, or under a mode, goes torch's way.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from lightning_dpx.view.dispatch import lookups
from lightning_dpx.view.keys import NOT_REPLAYED
from lightning_dpx.view.sliced import Sliced

_has_modes = torch._C._is_torch_function_mode_enabled
_is_enabled = torch._C._is_torch_function_enabled
# The commonest methods, and the name under which torch hands each to `__torch_function__`.
METHODS = {name: name for name in ("view", "reshape", "transpose", "permute", "contiguous", "to", "unsqueeze", "mean")}
METHODS |= {"pow": "pow", "__getitem__": "__getitem__", "__neg__": "neg", "__matmul__": "matmul", "__sub__": "sub"}
METHODS |= {"__add__": "add", "__radd__": "add", "__mul__": "mul", "__rmul__": "mul", "__truediv__": "div"}


def _method(name: str) -> Callable[..., object]:
    torchs, func = getattr(Tensor, name), getattr(Tensor, METHODS[name])

    def method(*args: Any, **kwargs: Any) -> object:
        result = NOT_REPLAYED if _has_modes() or not _is_enabled() else lookups[func](func, args, kwargs)
        return torchs(*args, **kwargs) if result is NOT_REPLAYED else result

    method.__name__ = name  # By that, Dynamo knows it for a method of tensors.
    return method


def _handle(func: Any, operands: Any, /, *args: Any, **kwargs: Any) -> object:
    """``handle_torch_function``, which a function that torch has written in Python calls for a tensor subclass."""
    is_ours = args and type(args[0]) is Sliced and not _has_modes()
    result = lookups[func](func, args, kwargs) if is_ours else NOT_REPLAYED
    return handle_torch_function(func, operands, *args, **kwargs) if result is NOT_REPLAYED else result


@wraps(nn.Linear.forward)  # TorchScript then reads torch's source.
def _linear(self: nn.Linear, input: Tensor) -> object:
    """The commonest layer. ``F.linear`` itself must stay, since tensor subclasses know it by its identity."""
    func, args = F.linear, (input, self.weight, self.bias)
    is_ours = type(input) is Sliced and func is torch._C._nn.linear and not _has_modes() and _is_enabled()
    result = lookups[func](func, args, None) if is_ours else NOT_REPLAYED
    return func(*args) if result is NOT_REPLAYED else result


def in_torch() -> dict[tuple[object, str], object]:
    """What to replace while a step's code runs. Whatever another library has replaced stays."""
    ours: dict[tuple[object, str], object] = {}
    for module in (F, torch._tensor):
        if module.handle_torch_function is handle_torch_function:
            ours[module, "handle_torch_function"] = _handle
    if getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear):
        ours[nn.Linear, "forward"] = _linear
    return ours


for name in METHODS:
    setattr(Sliced, name, _method(name))
