"""Estimate an optimizer's state before it exists."""

import copy
import inspect
from typing import Any

import torch
from torch.optim import Optimizer


def state_bytes(optimizer: Optimizer) -> int | None:
    """The bytes of the unsharded state, from one step on a small parameter. None for an optimizer that refuses that."""
    inner: Any = getattr(optimizer, "optim", optimizer)
    if not type(inner).__module__.startswith("torch.optim."):
        return None
    accepted = inspect.signature(type(inner)).parameters.keys() - {"params", "fused", "capturable", "foreach"}
    if any(torch.nn.parameter.is_lazy(parameter) for group in optimizer.param_groups for parameter in group["params"]):
        return None
    total = 0.0
    for group in optimizer.param_groups:
        probe = torch.nn.Parameter(torch.ones(32, 32, device="cpu"))
        probe.grad = torch.ones_like(probe)
        try:
            tried = type(inner)([probe], **copy.deepcopy({key: group[key] for key in accepted & group.keys()}))
            tried.step()
        except (TypeError, ValueError, RuntimeError):
            return None
        held = sum(value.numel() for value in tried.state[probe].values() if getattr(value, "ndim", 0))
        trained = sum(parameter.nbytes for parameter in group["params"] if parameter.requires_grad)
        total += held / probe.numel() * trained
    return round(total)
