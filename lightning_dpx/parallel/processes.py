"""One process a device: gradients are all-reduced in buckets, and buffers follow rank 0's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchmetrics import Metric
from typing_extensions import override

from lightning_dpx.comm.group import UNBUILT
from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.parallel.buckets import CommunicationHook
from lightning_dpx.parallel.reducer import BucketedGradients
from lightning_dpx.patching import Patches
from lightning_dpx.sync.batch_norm import batch_norm_layers
from lightning_dpx.sync.lazy_layers import is_unbuilt
from lightning_dpx.sync.module_state import copy_from_first_rank, differing, shared_tensors

_COMPRESSED_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, None: None}


@dataclass(frozen=True, kw_only=True)
class DDPSettings:
    """What the arguments of ``DDPStrategy`` decide."""

    local_processes: int
    bucket_bytes: int
    hook: CommunicationHook | None
    shares_buffers: bool


@dataclass(eq=False)
class ProcessParallelism(Parallelism):
    """One rank of a DDP job.

    It sends rank 0's buffers to the others only after a step that changed them, where DDP does so before every step.
    BatchNorm's are left to the start of an evaluation, since training does not read them.
    """

    group: ProcessGroup
    settings: DDPSettings

    def __post_init__(self) -> None:
        super().__post_init__()
        self.local_processes = self.settings.local_processes
        self._is_manual = False
        self._lazy_layers: dict[str, nn.Module] = {}
        self._watched: list[tuple[str, nn.Module, str]] = []  # Each buffer's name, its owner, and its key there.
        self._marks: list[tuple[int, int]] = []
        self._shares = 0
        if self.settings.hook is not None:
            self.notes.add("hook", "ddp_comm_hook exchanges the gradients. If it is lossy, the run is not the same.")

    @override
    def set_up(self, patches: Patches, *, training: bool, manual_optimization: bool) -> None:
        self._is_manual = manual_optimization
        self._lazy_layers = {name: layer for name, layer in self.module.named_modules() if is_unbuilt(layer)}
        buffers = self._module_buffers()
        copy_from_first_rank(self.group, [*self._parameters().values(), *buffers.values()])
        super().set_up(patches, training=training, manual_optimization=manual_optimization)
        self._watched = [
            (name, owner, key)
            for prefix, owner in self.module.named_modules()
            if self.settings.shares_buffers and not isinstance(owner, _BatchNorm | Metric)
            for key in owner._buffers
            if (name := f"{prefix}.{key}".lstrip(".")) in buffers
        ]
        if training:
            size = self.settings.bucket_bytes
            compression = _COMPRESSED_TYPES[self.options.grad_compression]
            self._buckets = BucketedGradients(self.module, self.group, size, compression, self.settings.hook)
            self.gradients = self._buckets
            patches.callback(self._buckets.close)

    def _parameters(self) -> dict[str, Tensor]:
        return shared_tensors(self.module, self.module.named_parameters())

    def _module_buffers(self) -> dict[str, Tensor]:
        return shared_tensors(self.module, self.module.named_buffers())

    @override
    def describe_model(self) -> str:
        names = [name for name, layer in self._lazy_layers.items() if is_unbuilt(layer)]
        return f", {UNBUILT} {names}" if names else ""

    def _buffer_marks(self) -> list[tuple[int, int]]:
        buffers = (owner._buffers[key] for _, owner, key in self._watched)
        return [(id(buffer), 0 if buffer is None or buffer.is_inference() else buffer._version) for buffer in buffers]

    @override
    def before_step(self) -> None:
        self._marks = self._buffer_marks()

    @override
    def changed_buffers(self) -> tuple[int, ...]:
        return tuple(number for number, (old, new) in enumerate(zip(self._marks, self._buffer_marks())) if old != new)

    @override
    def after_step(self, changed_buffers: Sequence[int]) -> None:
        if not changed_buffers:
            return
        changed = (self._watched[number] for number in sorted(changed_buffers))
        buffers = {name: buffer for name, owner, key in changed if (buffer := owner._buffers[key]) is not None}
        # A cache that grows with the slice, such as a table of positions, is each rank's own.
        shapes = self.group.exchange("comparing buffers", {name: buffer.shape for name, buffer in buffers.items()})
        buffers = {name: each for name, each in buffers.items() if all(own.get(name) == each.shape for own in shapes)}
        self._shares += 1
        # Comparing waits for a GPU, so there it is done only when the count reaches a power of two.
        compares = not self.group.runs_ahead or self._shares.bit_count() == 1
        if compares and "buffers" not in self.notes.by_topic and (names := differing(self.group, buffers)):
            self.notes.warn(
                "buffers",
                f"The step changes the buffers {names[:4]} differently on each slice. Rank 0's are kept, so the run "
                "depends on the device count. Update them from gather_batch(...) of the data to make it exact.",
            )
        copy_from_first_rank(self.group, buffers.values())

    @override
    def before_evaluation(self) -> None:
        if self.settings.shares_buffers and not self.global_batch_norm and (layers := batch_norm_layers(self.module)):
            buffers = [buffer for layer in layers.values() for buffer in layer.buffers()]
            copy_from_first_rank(self.group, [buffer for buffer in buffers if not nn.parameter.is_lazy(buffer)])

    @override
    def before_epoch(self) -> None:
        self._buckets.cover(list(self._parameters().values()))

    @override
    def after_epoch(self) -> None:
        if self.settings.hook is not None:
            return
        tensors = self._parameters()
        if self.settings.shares_buffers and self.global_batch_norm:
            tensors |= self._module_buffers()
        if names := differing(self.group, tensors):
            self.notes.warn(
                "drift",
                f"The ranks no longer agree on {names[:4]}: something other than the optimizer sets them from a slice. "
                "Rank 0's are saved, so the run depends on the device count. Compute such updates from "
                "gather_batch(...) of the data.",
            )

    @override
    def before_optimizer_step(self) -> None:
        if self._buckets.stray and self._is_manual:
            raise ConfigurationError(
                "The optimizer is about to use gradients from loss.backward(), which only this rank has. Call "
                "self.manual_backward(loss) in its place."
            )
        self._buckets.complete()
        if self.group.gpu is not None:
            if self.settings.hook is not None:  # Its collectives are not on record. One that follows them is.
                self.group.start_gradient_sum(torch.zeros(1, device=self.home.device), None)()
            self.group.gpu.note_update()
