"""What autograd keeps of a weight for the backward: only a note, by which it is gathered again when it is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.fsdp.tensor import plainly
from lightning_dpx.fsdp.unit import Weight, weight_behind


class _SavedWeight(NamedTuple):
    weight: Weight
    version: int
    dtype: torch.dtype  # Autocast's, if it is a copy.
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _SavedTensor(NamedTuple):
    tensor: Tensor
    version: int


@contextmanager
def saving_notes_of_weights() -> Iterator[None]:
    """Run a step in here. A checkpoint's own hooks come first, and its second forward gathers for itself."""
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            yield
    except RuntimeError as error:
        if "support saved tensor hooks" not in str(error):
            raise
        raise ConfigurationError(
            "The step takes gradients with torch.func, which refuses the saved-tensor hooks through which dpx_fsdp "
            "frees weights. Take them with torch.autograd.grad, or use dpx_ddp."
        ) from error


def _pack(tensor: Tensor) -> object:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return tensor
    weight = weight_behind(tensor)
    if weight is None or weight.parameter.dpx_shard.dtype != tensor.dtype:
        weight = _weight_cast_to(tensor) if tensor.itemsize == 2 else None
    if weight is None:
        return _SavedTensor(tensor.detach(), tensor._version)  # With its graph, an output would never be freed.
    with plainly():
        version = weight.parameter._version
    return _SavedWeight(weight, version, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


_pack.is_no_checkpoint = True  # type: ignore[attr-defined]


def _weight_cast_to(tensor: Tensor) -> Weight | None:
    """The trained weight of which this is an unchanged copy in 16 bits."""
    base = tensor if tensor._base is None else tensor._base
    if type(base.grad_fn).__name__ != "ToCopyBackward0" or base._version or not base.is_contiguous():
        return None
    link, place = base.grad_fn.next_functions[0]  # type: ignore[union-attr]
    weights = getattr(link, "dpx_weights", None)
    return weights[place] if weights and weights[place].parameter.dpx_shard.device == base.device else None


def _unpack(saved: object) -> Tensor:
    if type(saved) is _SavedTensor:
        _require_unchanged(saved.tensor, saved.version)
        return saved.tensor
    if type(saved) is _SavedWeight:
        with plainly():
            _require_unchanged(saved.weight.parameter, saved.version)
        return saved.weight.values().to(saved.dtype).as_strided(saved.shape, saved.strides, saved.offset)
    assert isinstance(saved, Tensor)
    return saved


def _require_unchanged(tensor: Tensor, version: int) -> None:
    """Autograd leaves this check out where there are hooks."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{tensor.dtype} {list(tensor.shape)}] is at version {tensor._version}; expected version {version}."
        )
