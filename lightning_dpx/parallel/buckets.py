"""All-reduce gradients in buckets, overlapping the backward.

This stands in for torch's DistributedDataParallel, whose reducer weighs all ranks alike, needs a flag and a walk of
the graph for unused parameters, and cannot drop a slice's NaN. Gradients end up as views of the buckets.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.exact.step_report import Correction
from lightning_dpx.parallel.gradients import Gradients

_TAG = "exchanging gradients"
# Below this many bytes in all, gloo is faster when every rank sends its whole bucket to every other.
_DIRECT_BYTES = 2**21


class Bucket:
    """Gradients of one type in one tensor, followed by a flag for each that says whether any rank produced it.

    The public methods are those of ``torch.distributed.GradBucket``, for communication hooks.
    """

    def __init__(self, parameters: list[nn.Parameter], index: int) -> None:
        self._parameters = parameters
        self._index = index
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes) + len(sizes))
        self.values, self.flags = self.flat.split([sum(sizes), len(sizes)])
        self.views = [_shaped_like(part, parameter) for part, parameter in zip(self.values.split(sizes), parameters)]
        self.held = [False] * len(parameters)  # The view holds a gradient from before this backward.
        self.used = list(self.held)
        self.missing = 0
        self.last = False
        self.arrive: Callable[[], None] | None = None
        self._buffer = self.values

    def index(self) -> int:
        return self._index

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[Tensor]:
        return self.views

    def parameters(self) -> list[nn.Parameter]:
        return self._parameters

    def is_last(self) -> bool:
        return self.last

    def hold(self) -> None:
        for number, (parameter, view) in enumerate(zip(self._parameters, self.views)):
            gradient = parameter.grad
            parameter.grad = None
            self.held[number] = gradient is not None
            if gradient is not None and gradient is not view:
                view.copy_(gradient.detach())
        self.missing = sum(parameter.requires_grad for parameter in self._parameters)

    @torch.no_grad()
    def fill(self, held_factor: float, factor: float, counted: bool) -> None:
        """view = held x held_factor + fresh x factor, where a factor of 0 also wipes out NaN."""
        for number, (parameter, view) in enumerate(zip(self._parameters, self.views)):
            fresh = parameter.grad if counted else None
            parameter.grad = None
            held = self.held[number]
            self.used[number] = held or fresh is not None
            if fresh is not None and fresh.is_sparse:
                raise ConfigurationError("Only nn.Embedding and nn.EmbeddingBag may have sparse gradients.")
            if held and held_factor != 1:
                view.mul_(held_factor)
            if fresh is not None and factor:
                view.add_(fresh, alpha=factor) if held else torch.mul(fresh, factor, out=view)
            elif not held:
                view.zero_()

    def write_flags(self) -> None:
        self.flags.fill_(1)
        for number, used in enumerate(self.used):
            if not used:
                self.flags[number] = 0

    def publish(self, *, synced: bool) -> None:
        # Reading the flags waits for the device, which only a rank that lacks a gradient has to do.
        unsure = synced and any(p.requires_grad and not used for p, used in zip(self._parameters, self.used))
        for parameter, view, used in zip(self._parameters, self.views, self.flags.tolist() if unsure else self.used):
            if parameter.grad is not None:
                raise ConfigurationError(
                    "A parameter got a second gradient after its first was sent, as with shared weights under "
                    "reentrant activation checkpointing. Pass use_reentrant=False to checkpoint()."
                )
            parameter.grad = view if used else None


CommunicationHook = Callable[[Bucket], torch.futures.Future[Tensor]]


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad and not nn.parameter.is_lazy(parameter)


def _shaped_like(flat: Tensor, parameter: Tensor) -> Tensor:
    """A view with the parameter's memory layout, such as channels-last."""
    return flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())


class BucketedGradients(Gradients):
    """Between exchanges, the true gradient is the mean over ranks of ``.grad``, as under DistributedDataParallel."""

    def __init__(
        self,
        module: nn.Module,
        group: ProcessGroup,
        *,
        bucket_bytes: int,
        compression: torch.dtype | None = None,
        hook: CommunicationHook | None = None,
    ) -> None:
        self._module = module
        self._group = group
        self._bucket_bytes = bucket_bytes
        self._compression = compression
        self._hook = hook
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[nn.Parameter, Bucket] = {}
        self._sparse: dict[nn.Parameter, Tensor | None] = {}
        self._frozen: list[nn.Parameter] = []
        self._handles: list[RemovableHandle] = []
        self._active: list[Bucket] = []
        self._sent = 0
        self._correction: Callable[[], Correction] | None = None
        self._sync = self._running = self._overlapping = self._unsynced = False
        self._arrivals: set[nn.Parameter] = set()
        self._may_overlap: bool | None = None  # Known after one backward, which shows whether gradients come once.
        self.stray = False  # A backward has run that the strategy did not see.
        self._build()

    def _build(self) -> None:
        self.close()
        ignored = set(getattr(self._module, "_ddp_params_and_buffers_to_ignore", ()))
        named = [parameter for name, parameter in self._module.named_parameters() if name not in ignored]
        tables = (m for m in self._module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse)
        self._sparse = {table.weight: None for table in tables}  # type: ignore[misc]
        trained = [p for p in named if (_is_trained(p) or p in self._bucket_of) and p not in self._sparse]
        runs: list[list[nn.Parameter]] = []
        filling: dict[torch.dtype, tuple[list[nn.Parameter], int]] = {}
        for parameter in reversed(trained):  # About the order in which gradients arrive.
            run, size = filling.get(parameter.dtype, ([], 0))
            if not run or size >= self._bucket_bytes:
                run = []
                size = 0
                runs.append(run)
            run.append(parameter)
            filling[parameter.dtype] = run, size + parameter.nbytes
        self._buckets = [Bucket(run, index) for index, run in enumerate(runs)]
        self._bucket_of = {parameter: bucket for bucket in self._buckets for parameter in bucket.parameters()}
        self._frozen = [p for p in named if p not in self._bucket_of and p not in self._sparse]
        for parameter in trained:
            wanted = parameter.requires_grad  # A toggled optimizer may have it switched off just now.
            self._handles.append(parameter.requires_grad_().register_post_accumulate_grad_hook(self._arrived))
            parameter.requires_grad_(wanted)

    def cover(self, parameters: Sequence[Tensor]) -> None:
        """Take in parameters that were added to the module, or put in the place of others, since the last call."""
        if any(_is_trained(p) and p not in self._bucket_of and p not in self._sparse for p in parameters):
            self._build()

    def begin(self, correction: Callable[[], Correction] | None, *, sync: bool) -> None:
        self.cover(self._frozen)
        self._correction = correction
        self._sync = sync
        self._running = True
        self._sent = 0
        self.stray = False
        # With several optimizers, a toggled one has no part in most buckets.
        self._active = [b for b in self._buckets if self._unsynced or any(p.requires_grad for p in b.parameters())]
        for bucket in self._active:
            bucket.last = bucket is self._active[-1]
            bucket.hold()
        for parameter in self._sparse:
            self._sparse[parameter] = parameter.grad
            parameter.grad = None

    def expect_last_backward(self) -> None:
        self._arrivals.clear()
        self._overlapping = True

    def _arrived(self, parameter: Any) -> None:
        if not self._running:
            self.stray = True
        elif self._overlapping:
            if parameter in self._arrivals:
                self._may_overlap = False
            self._arrivals.add(parameter)
            self._bucket_of[parameter].missing -= 1
            while self._may_overlap and self._sent < len(self._active) and not self._active[self._sent].missing:
                assert self._correction is not None
                self._send_next(self._correction())

    def discard(self) -> None:
        for parameter in (*self._bucket_of, *self._sparse):
            parameter.grad = None

    def finish(self, corrections: Sequence[Correction]) -> None:
        while self._sent < len(self._active):
            self._send_next(corrections[0])
        self._exchange_sparse(corrections[0])
        for bucket in self._active:
            if bucket.arrive is not None:
                bucket.arrive()
            bucket.arrive = None
            bucket.publish(synced=self._sync)
        if self._may_overlap is None and self._overlapping:
            self._may_overlap = True
        self._running = self._overlapping = False
        self._unsynced = not self._sync
        self._correction = None

    def complete(self) -> None:
        if self._unsynced:
            self.begin(None, sync=True)
            self.finish([Correction(0.0, False)])

    def _send_next(self, correction: Correction) -> None:
        bucket = self._active[self._sent]
        ranks = self._group.size
        self._sent += 1
        if self._sync and self._hook is None:  # The ranks' buckets are about to be summed.
            bucket.fill(1 / ranks, *correction)
        else:  # They stay, or go to a hook that averages them.
            bucket.fill(1, correction.factor * ranks, correction.counted)
        if self._sync:
            bucket.write_flags()
            bucket.arrive = self._sum(bucket.flat, self._compression) if self._hook is None else self._run_hook(bucket)

    def _sum(self, flat: Tensor, compression: torch.dtype | None) -> Callable[[], None]:
        group = self._group
        wire = flat.to(compression) if compression and flat.is_floating_point() else flat
        if wire.device.type == "cpu" and wire.nbytes * group.size <= _DIRECT_BYTES:
            rows = wire.new_empty(group.size, len(wire))
            work = dist.all_to_all_single(rows, wire.repeat(group.size, 1), group=group.gradients, async_op=True)
        else:
            rows = None
            work = dist.all_reduce(wire, group=group.gradients, async_op=True)

        def arrive() -> None:
            group.wait(work, _TAG)
            if rows is not None:
                torch.sum(rows.to(flat.dtype), 0, out=flat)
            elif wire is not flat:
                flat.copy_(wire)

        return arrive

    def _run_hook(self, bucket: Bucket) -> Callable[[], None]:
        assert self._hook is not None
        bucket.set_buffer(bucket.values)
        flags_arrive = self._sum(bucket.flags, None)
        future = self._hook(bucket)

        def arrive() -> None:
            flags_arrive()
            self._group.wait(future, _TAG)
            bucket.values.copy_(future.value())

        return arrive

    def _exchange_sparse(self, correction: Correction) -> None:
        """Sparse gradients are exchanged after every backward, so a held one is the same on all ranks."""
        for parameter, total in self._sparse.items():
            fresh = parameter.grad if correction.counted and correction.factor else None
            mine = None if fresh is None else (fresh.coalesce() * correction.factor).cpu()
            for part in self._group.exchange(_TAG, mine):
                if part is not None:
                    total = part.to(parameter.device) if total is None else total + part.to(parameter.device)
            parameter.grad = total

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
