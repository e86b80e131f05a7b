"""What an operation without a rule does: it runs on whole tensors, alike on every rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_dpx.errors import ViewError
from lightning_dpx.view.loans import share_memory
from lightning_dpx.view.tensor import Sliced


def name_of(func: Any) -> str:
    return str((func.__self__ if func.__name__ in ("__get__", "__set__") else func).__name__)


def _with_version(tensor: Tensor) -> Tensor:
    """A tensor of inference mode does not count the writes to it."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()


def run_settled(func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> object:
    def whole(tensor: Sliced) -> Tensor:
        if tensor.whole is None:
            return tensor.gathered("a settled view")
        return tensor.whole

    args, kwargs = tree_map_only(Sliced, whole, (args, kwargs))
    return func(*args, **kwargs)


def sliced_again(result: Tensor, operand: Sliced) -> Tensor:
    """Activations that come out as they went in, as from a shuffle, go on to layers that should share the work."""
    is_activation = result.ndim > 1 and result.is_floating_point() and result.layout == torch.strided
    return (
        operand.like(operand.split_.cut(result).clone()) if is_activation and result.shape == operand.shape else result
    )


def run_whole(
    name: str,
    func: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    *,
    stays_whole: bool = False,
) -> Any:
    copies: dict[int, tuple[Sliced, Tensor]] = {}

    def gather(tensor: Sliced) -> Tensor:
        if tensor.number not in copies:
            copies[tensor.number] = tensor, _with_version(tensor.gathered(name))
        return copies[tensor.number][1]

    whole_args, whole_kwargs = tree_map_only(Sliced, gather, (args, kwargs))
    versions = [copy._version for _, copy in copies.values()]
    result = func(*whole_args, **whole_kwargs)

    results = [leaf for leaf in tree_leaves(result) if type(leaf) is Tensor]
    for (tensor, copy), version in zip(copies.values(), versions):
        if copy._version != version or copy.shape != tensor.shape:
            _write_back(name, tensor, copy, value=args[-1] if name == "__setitem__" else None)
            if result is copy:
                return tensor
        else:
            tensor.view_.loans.add(name, tensor.local, copy, results)

    operands = [leaf for leaf in tree_leaves((whole_args, whole_kwargs)) if isinstance(leaf, Tensor)]
    if stays_whole or type(result) is not Tensor or not copies or any(share_memory(result, each) for each in operands):
        return result
    first, _ = next(iter(copies.values()))
    return sliced_again(result, first)


def _write_back(name: str, tensor: Sliced, copy: Tensor, value: object) -> None:
    if copy.shape != tensor.shape or not copy.is_contiguous():
        raise ViewError(f"{name} changes the shape of a tensor in place. Use the form that returns a new tensor.")
    tensor.view_.loans.before_writing(tensor.local, value)
    tensor.local.copy_(tensor.split_.cut(copy))
