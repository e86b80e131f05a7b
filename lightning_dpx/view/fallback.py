"""Run an operation that has no rule: gather its operands, and run it alike on every rank."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_dpx.errors import DPXError, is_out_of_memory
from lightning_dpx.view.aliases import GatheredCopy, share_memory
from lightning_dpx.view.arguments import leaves
from lightning_dpx.view.layout import with_strides
from lightning_dpx.view.sliced import Sliced, cut_from


def name_of(func: Any) -> str:
    return str((func.__self__ if func.__name__ in ("__get__", "__set__") else func).__name__)


def with_global_shapes(error: Exception, func: Any, args: Sequence[object], kwargs: dict[str, object]) -> Exception:
    """The error that one device raises in place of a rule's, whose message has the shapes of a slice."""
    if isinstance(error, DPXError) or is_out_of_memory(error) or not re.search(r"\d", str(error)):
        return error
    try:
        args, kwargs = tree_map_only(Sliced, _zeros, (args, kwargs))
        func(*args, **kwargs)
    except Exception as of_one_device:
        if type(of_one_device) is type(error) and not is_out_of_memory(of_one_device):
            return of_one_device
    return error


def _zeros(x: Sliced) -> Tensor:
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device)


def _copy_of(tensor: Sliced, doing: str) -> Tensor:
    copy = with_strides(tensor.gathered(doing), tensor.global_layout().strides)
    if not copy.is_inference():
        return copy
    with torch.inference_mode(False):  # A tensor of inference mode does not count the writes to it.
        return torch.empty_strided(copy.shape, copy.stride(), dtype=copy.dtype, device=copy.device).copy_(copy)


def replica_of(x: Sliced) -> Tensor:
    """All rows of a sliced tensor: those that the view has gathered for good, or else a new copy."""
    return x.gathered("a replicated view") if x.replica is None else x.replica


def with_replicas(args: Sequence[object], kwargs: dict[str, object]) -> tuple[Any, Any] | None:
    """The arguments, with the tensors that the view has gathered for good in their places. None if there are none."""
    if not any(type(each) is Sliced and each.stands_for_replica() for each in leaves((args, kwargs))):
        return None
    return tree_map_only(Sliced, lambda x: x.replica if x.stands_for_replica() else x, (args, kwargs))


def sliced_again(result: Tensor, operand: Sliced) -> Tensor:
    """Cut a result that has the shape of its operand, as after a shuffle, so that later layers share the work."""
    is_activation = result.ndim > 1 and result.is_floating_point() and result.layout == torch.strided
    if not (is_activation and result.shape == operand.shape):
        return result
    return cut_from(result, operand.split_.cut(result).clone(), operand.split_, operand.view_)


def run_gathered(
    name: str,
    func: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    *,
    is_custom: bool = False,
) -> Any:
    """Run ``func`` on gathered copies, and write back what it changes. A custom function's result stays replicated."""
    copies: dict[int, tuple[Sliced, GatheredCopy]] = {}

    def gather(x: Sliced) -> Tensor:
        x.view_.refuse_recording()
        if id(x) not in copies:
            copy = x.view_.aliases.copy_for(name, x.local, x.split_, x.identity, partial(_copy_of, x, name))
            copies[id(x)] = x, copy
        return copies[id(x)][1].tensor

    args, kwargs = tree_map_only(Sliced, gather, (args, kwargs))
    for x, _ in copies.values():
        x.view_.fallbacks += 1
        x.view_.policy.note_gather()
    result = func(*args, **kwargs)

    if is_custom or isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):  # A kernel may write unseen.
        for _, copy in copies.values():
            copy.remember_rows()
    results = [leaf for leaf in tree_leaves(result) if type(leaf) is Tensor]
    for x, copy in copies.values():
        gathered = copy.tensor
        stands_for_copy: Tensor = x
        if copy.is_written:
            x.view_.aliases.before_writing(x.local, copy)
            copy.write_back()
            x.origin = x.view_.sums.origin
        else:
            copy.merge_back()
            is_alias = isinstance(result, np.ndarray) or name == "data"
            if is_alias or any(share_memory(each, gathered) for each in results):
                x.view_.aliases.keep(copy)
                stands_for_copy = gathered.view_as(gathered)  # The tracker sees only whether it has views.
        if any(each is gathered for each in results):
            result = tree_map_only(Tensor, partial(_replaced, gathered, stands_for_copy), result)

    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if is_custom or type(result) is not Tensor or not copies or any(share_memory(result, each) for each in operands):
        return result
    first, _ = next(iter(copies.values()))
    return sliced_again(result, first)


def _replaced(old: Tensor, new: Tensor, tensor: Tensor) -> Tensor:
    return new if tensor is old else tensor
