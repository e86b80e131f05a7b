"""What an operation without a rule does: it runs on whole tensors, alike on every rank."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_dpx.view.layout import Layout, with_strides
from lightning_dpx.view.loans import Loan, share_memory
from lightning_dpx.view.split import Split
from lightning_dpx.view.tensor import Sliced, View


def name_of(func: Any) -> str:
    return str((func.__self__ if func.__name__ in ("__get__", "__set__") else func).__name__)


def _copy_of(tensor: Sliced, doing: str) -> Tensor:
    copy = with_strides(tensor.gathered(doing), tensor.global_layout().strides)
    if not copy.is_inference():
        return copy
    with torch.inference_mode(False):  # A tensor of inference mode does not count the writes to it.
        return torch.empty_strided(copy.shape, copy.stride(), dtype=copy.dtype, device=copy.device).copy_(copy)


def run_settled(func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> object:
    def whole(tensor: Sliced) -> Tensor:
        if tensor.whole is None:
            return tensor.gathered("a settled view")
        return tensor.whole

    args, kwargs = tree_map_only(Sliced, whole, (args, kwargs))
    return func(*args, **kwargs)


def cut_from(whole: Tensor, local: Tensor, split: Split, view: View) -> Sliced:
    """The sliced tensor whose rows ``local`` have been taken from ``whole``."""
    sliced = Sliced(local, split, view)
    if split.rows.are_thin and not whole.is_contiguous():
        sliced.layout_ = Layout(whole.stride(), int(local.storage_offset()))
    return sliced


def sliced_again(result: Tensor, operand: Sliced) -> Tensor:
    """Activations that come out as they went in, as from a shuffle, go on to layers that should share the work."""
    is_activation = result.ndim > 1 and result.is_floating_point() and result.layout == torch.strided
    if not (is_activation and result.shape == operand.shape):
        return result
    return cut_from(result, operand.split_.cut(result).clone(), operand.split_, operand.view_)


def run_whole(
    name: str,
    func: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    *,
    is_custom: bool = False,
) -> Any:
    """Run ``func`` on gathered copies, and write back what it changes. A custom function's result stays whole."""
    loans: dict[int, tuple[Sliced, Loan]] = {}

    def gather(tensor: Sliced) -> Tensor:
        if id(tensor) not in loans:
            copy = partial(_copy_of, tensor, name)
            loans[id(tensor)] = (
                tensor,
                tensor.view_.loans.borrow(name, tensor.local, tensor.split_, tensor.number, copy),
            )
        return loans[id(tensor)][1].copy

    whole_args, whole_kwargs = tree_map_only(Sliced, gather, (args, kwargs))
    result = func(*whole_args, **whole_kwargs)

    if is_custom or isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):  # A kernel may write unseen.
        for _, loan in loans.values():
            loan.remember_rows()
    results = [leaf for leaf in tree_leaves(result) if type(leaf) is Tensor]
    for tensor, loan in loans.values():
        copy = loan.copy
        stands_for_copy: Tensor = tensor
        if loan.is_written:
            tensor.view_.loans.before_writing(tensor.local, loan)
            loan.write_back()
            tensor.origin = tensor.view_.sums.origin
        else:
            loan.merge_back()
            if isinstance(result, np.ndarray) or name == "data" or any(share_memory(each, copy) for each in results):
                tensor.view_.loans.keep(loan)
                stands_for_copy = copy.view_as(copy)  # The loan sees only whether it has views.
        if any(each is copy for each in results):
            result = tree_map_only(Tensor, partial(_replaced, copy, stands_for_copy), result)

    operands = [leaf for leaf in tree_leaves((whole_args, whole_kwargs)) if isinstance(leaf, Tensor)]
    if is_custom or type(result) is not Tensor or not loans or any(share_memory(result, each) for each in operands):
        return result
    first, _ = next(iter(loans.values()))
    return sliced_again(result, first)


def _replaced(old: Tensor, new: Tensor, tensor: Tensor) -> Tensor:
    return new if tensor is old else tensor
