"""One process a device: gradients are all-reduced in buckets, and buffers follow rank 0's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_dpx.comm.group import UNBUILT
from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.options import Options
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.parallel.buckets import CommunicationHook
from lightning_dpx.parallel.reducer import BucketedGradients
from lightning_dpx.patching import Patches
from lightning_dpx.sync.batch_norm import batch_norm_layers, install_batch_norm, make_sync_batch_norm_plain
from lightning_dpx.sync.lazy_layers import is_unbuilt
from lightning_dpx.sync.module_state import BufferWatch, copy_from_first_rank, differing, shared_tensors

_COMPRESSED_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, None: None}


@dataclass(frozen=True, kw_only=True)
class DDPSettings:
    """What the arguments of ``DDPStrategy`` decide."""

    local_processes: int
    bucket_bytes: int
    hook: CommunicationHook | None
    shares_buffers: bool


class ProcessParallelism(Parallelism):
    """One rank of a DDP job."""

    group: ProcessGroup
    _buckets: BucketedGradients  # In a fit.

    def __init__(
        self,
        module: nn.Module,
        options: Options,
        device: torch.device,
        group: ProcessGroup,
        notes: Notes,
        settings: DDPSettings,
    ) -> None:
        super().__init__(module, options, device, group, notes)
        self.local_processes = settings.local_processes
        self._settings = settings
        self._buffers: BufferWatch | None = None
        self._is_manual = False
        self._lazy_layers: dict[str, nn.Module] = {}
        if settings.hook is not None:
            notes.add("hook", "ddp_comm_hook exchanges the gradients. If it is lossy, the run is not the same.")

    @override
    def set_up(self, patches: Patches, *, training: bool, manual_optimization: bool) -> None:
        self._is_manual = manual_optimization
        self._lazy_layers = {name: layer for name, layer in self.module.named_modules() if is_unbuilt(layer)}
        copy_from_first_rank(self.group, [*self._parameters().values(), *self._module_buffers().values()])
        make_sync_batch_norm_plain(self.module, patches)
        install_batch_norm(self.home, patches, across_slices=self.global_batch_norm)
        if self._settings.shares_buffers:
            self._buffers = BufferWatch(self.module, self.group, self.notes)
        if training:
            size = self._settings.bucket_bytes
            compression = _COMPRESSED_TYPES[self.options.grad_compression]
            self._buckets = BucketedGradients(self.module, self.group, size, compression, self._settings.hook)
            self.gradients = self._buckets
            patches.callback(self.gradients.close)

    def _parameters(self) -> dict[str, Tensor]:
        return shared_tensors(self.module, self.module.named_parameters())

    def _module_buffers(self) -> dict[str, Tensor]:
        return shared_tensors(self.module, self.module.named_buffers())

    @override
    def describe_model(self) -> str:
        names = [name for name, layer in self._lazy_layers.items() if is_unbuilt(layer)]
        return f", {UNBUILT} {names}" if names else ""

    @override
    def before_step(self) -> None:
        if self._buffers is not None:
            self._buffers.mark()

    @override
    def changed_buffers(self) -> tuple[int, ...]:
        return () if self._buffers is None else self._buffers.changed()

    @override
    def after_step(self, changed_buffers: Sequence[int]) -> None:
        if self._buffers is not None and changed_buffers:
            self._buffers.share(sorted(changed_buffers))

    @override
    def before_evaluation(self) -> None:
        if self._settings.shares_buffers and not self.global_batch_norm and (layers := batch_norm_layers(self.module)):
            buffers = [buffer for layer in layers.values() for buffer in layer.buffers()]
            copy_from_first_rank(self.group, [buffer for buffer in buffers if not nn.parameter.is_lazy(buffer)])

    @override
    def before_epoch(self) -> None:
        self._buckets.cover(list(self._parameters().values()))

    @override
    def after_epoch(self) -> None:
        if self._settings.hook is not None:
            return
        tensors = self._parameters()
        if self._settings.shares_buffers and self.global_batch_norm:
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
            if self._settings.hook is not None:  # Its collectives are not on record. One that follows them is.
                self.group.start_gradient_sum(torch.zeros(1, device=self.home.device), None)()
            self.group.gpu.note_update()
