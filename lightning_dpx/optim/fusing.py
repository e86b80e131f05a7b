"""Switch optimizers to their fused kernels where that changes nothing but the speed."""

from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import StateDict

from lightning_dpx.shards import is_shard

# Fused SGD is left out: it fails when only some parameters have a momentum buffer, as after an idle branch.
_FUSABLE = (Adam, AdamW)


class Fusing:
    """Sets ``fused`` on parameter groups after construction.

    An optimizer built with ``fused=True`` also claims to unscale mixed-precision gradients itself, and Lightning then
    refuses to clip them. This way it makes no such claim.
    """

    def __init__(self) -> None:
        self._fused: dict[Optimizer, set[int]] = {}

    def __bool__(self) -> bool:
        return any(self._fused.values())

    def apply(self, optimizer: Optimizer) -> None:
        """Call again after loading a state, which brings its own groups."""
        inner = getattr(optimizer, "optim", optimizer)  # A sharded optimizer holds the real one.
        if type(inner) not in _FUSABLE:
            return
        self._fused[optimizer] = set()
        for number, group in enumerate(optimizer.param_groups):
            if _may_be_fused(group) and all(map(_suits_kernel, group["params"])):
                group["fused"] = True
                self._fused[optimizer].add(number)
                for parameter in group["params"]:
                    if "step" in (state := inner.state.get(parameter, {})):
                        state.update({name: value.contiguous() for name, value in state.items()})
                        state["step"] = state["step"].to(parameter.device, torch.float32)

    def align_gradients(self, optimizer: Optimizer) -> None:
        """Give each gradient its weight's strides. The kernel would misread one that a hook left transposed."""
        for number in self._fused.get(optimizer, ()):
            for parameter in optimizer.param_groups[number]["params"]:
                if parameter.grad is not None and parameter.grad.stride() != parameter.stride():
                    parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)

    def as_written(self, optimizer: Optimizer, state: StateDict) -> StateDict:
        """An optimizer's saved state as the user's own settings would have left it."""
        for number in self._fused.get(optimizer, ()) if state else ():
            group = state["param_groups"][number]
            group["fused"] = None
            for index in group["params"]:
                if index in state["state"]:
                    state["state"][index] = {**state["state"][index], "step": state["state"][index]["step"].cpu()}
        return state


def _may_be_fused(group: dict[str, Any]) -> bool:
    tensors = any(isinstance(value, torch.Tensor) for value in (group["lr"], *group["betas"]))
    chosen = group["fused"] is not None or group["foreach"] is not None
    return not (tensors or chosen or group["capturable"] or group["differentiable"])


def _suits_kernel(parameter: torch.Tensor) -> bool:
    return (
        (type(parameter) is torch.nn.Parameter or is_shard(parameter))
        and parameter.dtype in (torch.float32, torch.float64)
        and parameter.device.type in ("cpu", "cuda")
        and parameter.is_contiguous()
    )
