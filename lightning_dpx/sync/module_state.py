"""Keep parameters and buffers equal on all ranks."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_dpx.comm.group import Group
from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.devices import HostCopy, widest_float
from lightning_dpx.shards import is_shard, own_part


def shared_tensors(module: nn.Module, named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    return {name: tensor for name, tensor in named if name not in ignored and not (is_lazy(tensor) or is_shard(tensor))}


def require_alike(group: Group, tensors: Iterable[Tensor]) -> None:
    tag = "copying rank 0's weights and buffers"
    if not group.are_alike(tag, [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]):
        raise ValueError(
            "The ranks' models have parameters or buffers of different shapes or types. Build the same model on all."
        )


def copy_from_first_rank(group: ProcessGroup, tensors: Iterable[Tensor]) -> None:
    own = list(tensors)
    require_alike(group, own)
    has_inference_tensors = any(tensor.is_inference() for tensor in own)  # As buffers made in an evaluation are.
    with torch.inference_mode(has_inference_tensors), torch.no_grad():
        group.copy_from_first(own)


def stored_values(tensor: Tensor) -> Tensor:
    """The numbers that a tensor of any layout and type holds, as a dense tensor."""
    values = own_part(tensor).detach()
    if values.layout != torch.strided:
        values = values.to_sparse_coo().coalesce().values()
    if values.is_quantized:
        values = values.int_repr()
    return values.view(torch.uint8) if values.itemsize == 1 else values  # Floats of 8 bits take no arithmetic.


def digest(tensors: Iterable[Tensor]) -> list[str]:
    """A checksum of each tensor."""
    built = (stored_values(tensor) for tensor in tensors if not is_lazy(tensor))
    magnitudes = (values.abs() if values.dtype.is_signed else values for values in built)
    sums = [values.sum(dtype=widest_float(values.device)) for values in magnitudes]
    return list(map(repr, HostCopy(sums).wait()))  # As text, NaN equals NaN.


def differing(group: Group, tensors: dict[str, Tensor]) -> list[str]:
    """The names of the tensors that are not the same on all ranks."""
    digests = group.exchange("comparing the ranks' weights", digest(tensors.values()))
    return [name for name, values in zip(tensors, zip(*digests)) if len(set(values)) > 1]


class BufferSnapshot:
    """The buffers at one moment, to undo a forward."""

    def __init__(self, module: nn.Module) -> None:
        self._saved = [
            (owner, key, buffer.clone())
            for owner in module.modules()
            for key, buffer in owner._buffers.items()
            if buffer is not None and not is_lazy(buffer)
        ]

    def restore(self) -> None:
        for owner, key, buffer in self._saved:
            owner._buffers[key] = buffer.clone()
