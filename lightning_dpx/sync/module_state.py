"""Keep parameters and buffers equal on all ranks."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_dpx.comm.group import Group
from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.devices import HostCopy, widest_float
from lightning_dpx.errors import Notes


def shared_tensors(module: nn.Module, named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    return {name: tensor for name, tensor in named if name not in ignored and not is_lazy(tensor)}


def copy_from_first_rank(group: ProcessGroup, tensors: Iterable[Tensor]) -> None:
    tag = "copying rank 0's weights and buffers"
    own = list(tensors)
    if not group.are_alike(tag, [(tuple(tensor.shape), tensor.dtype) for tensor in own]):
        raise ValueError(
            "The ranks' models have parameters or buffers of different shapes or types. Build the same model on all."
        )
    has_inference_tensors = any(tensor.is_inference() for tensor in own)  # As buffers made in an evaluation are.
    with torch.inference_mode(has_inference_tensors), torch.no_grad():
        group.copy_from_first(own)


def stored_values(tensor: Tensor) -> Tensor:
    """The numbers that a tensor of any layout and type holds, as a dense tensor."""
    values = tensor.detach()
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
    if digests.count(digests[0]) == len(digests):
        return []
    return [name for name, values in zip(tensors, zip(*digests)) if len(set(values)) > 1]


class BufferWatch:
    """Sends rank 0's buffers to the others only after a step that changed them, where DDP does so before every step.

    BatchNorm's are left to the start of an evaluation, since training does not read them.
    """

    def __init__(self, module: nn.Module, group: ProcessGroup, notes: Notes) -> None:
        self._group = group
        self._notes = notes
        shared = shared_tensors(module, module.named_buffers())
        self._slots = [
            (name, owner, key)
            for prefix, owner in module.named_modules()
            if not isinstance(owner, _BatchNorm | Metric)
            for key in owner._buffers
            if (name := f"{prefix}.{key}".lstrip(".")) in shared
        ]
        self._marks: list[tuple[int, int]] = []
        self._shares = 0

    def _read(self) -> list[tuple[int, int]]:
        buffers = (owner._buffers[key] for _, owner, key in self._slots)
        return [(id(buffer), 0 if buffer is None or buffer.is_inference() else buffer._version) for buffer in buffers]

    def mark(self) -> None:
        self._marks = self._read()

    def changed(self) -> tuple[int, ...]:
        return tuple(number for number, (old, new) in enumerate(zip(self._marks, self._read())) if old != new)

    def share(self, changed: Sequence[int]) -> None:
        slots = (self._slots[number] for number in changed)
        buffers = {name: buffer for name, owner, key in slots if (buffer := owner._buffers[key]) is not None}
        # A cache that grows with the slice, such as a table of positions, is each rank's own.
        shapes = self._group.exchange("comparing buffers", {name: buffer.shape for name, buffer in buffers.items()})
        if shapes.count(shapes[0]) < len(shapes):
            buffers = {name: b for name, b in buffers.items() if all(own.get(name) == b.shape for own in shapes)}
        self._shares += 1
        # Comparing waits for a GPU, so there it is done only when the count reaches a power of two.
        compares = not self._group.runs_ahead or self._shares.bit_count() == 1
        if compares and "buffers" not in self._notes.by_topic and (names := differing(self._group, buffers)):
            self._notes.warn(
                "buffers",
                f"The step changes the buffers {names[:4]} differently on each slice. Rank 0's are kept, so the run "
                "depends on the device count. Update them from gather_batch(...) of the data to make it exact.",
            )
        copy_from_first_rank(self._group, buffers.values())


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
