"""All-reduce gradients in buckets, overlapping the backward.

This stands in for torch's DistributedDataParallel, whose reducer weighs all ranks alike, needs a flag and a walk of
the graph for unused parameters, and cannot drop a slice's NaN.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.parallel.buckets import Bucket, CommunicationHook
from lightning_dpx.parallel.gradients import Gradients
from lightning_dpx.parallel.hooks import DeferredHooks
from lightning_dpx.patching import attributes_set
from lightning_dpx.shards import is_shard
from lightning_dpx.sync.report import Correction

_TAG = "exchanging gradients"


class _Phase(Enum):
    IDLE = auto()
    BACKWARD = auto()  # From `begin` to `finish`.
    OVERLAPPED = auto()  # The same, once buckets have been free to leave.


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad and not nn.parameter.is_lazy(parameter)


@dataclass(eq=False)
class BucketedGradients(Gradients):
    """The gradients of a DDP rank, which are all-reduced in buckets.

    Between exchanges, the true gradient is the mean over ranks of ``.grad``, as under DistributedDataParallel.

    A bucket is full at another moment on a rank that skipped a layer. On GPUs all ranks must start collectives in one
    order, so there each bucket has an agreed place among the model's own. It leaves there, full or not. Should one of
    its gradients come later, the buckets are sent once more, and the places are moved.
    """

    module: nn.Module
    group: ProcessGroup
    bucket_bytes: int = field()  # The base class has a default.
    compression: torch.dtype | None = None
    hook: CommunicationHook | None = None
    can_overlap = True

    def __post_init__(self) -> None:
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[nn.Parameter, Bucket] = {}
        self._sparse: dict[nn.Parameter, Tensor | None] = {}
        self._frozen: list[nn.Parameter] = []
        self._handles = ExitStack()
        self._active: list[Bucket] = []
        self._sent = 0
        self._correction: Callable[[], Correction] | None = None  # Set while buckets may leave.
        self._phase = _Phase.IDLE
        self._sync = False  # The backward under way exchanges its gradients.
        self._unsynced = False  # The last one did not.
        self._collectives = 0  # The model's own, so far in this backward.
        self._arrivals: set[nn.Parameter] = set()
        self._arrive_once: bool | None = None  # Known after one backward.
        self.stray = False  # A backward has run that the strategy did not see.
        self._user_hooks = DeferredHooks(self._arrived)
        if not self.group.are_alike("the order of the parameters", list(dict(self.module.named_parameters()))):
            raise ConfigurationError(
                "The ranks' modules list their parameters in different orders or under different names, as when layers "
                "are made in a loop over a set of strings. Loop over sorted(...), or set PYTHONHASHSEED=0."
            )
        self._build()

    def _build(self) -> None:
        self.close()
        ignored = set(getattr(self.module, "_ddp_params_and_buffers_to_ignore", ()))
        named = [each for name, each in self.module.named_parameters() if name not in ignored and not is_shard(each)]
        tables = (m for m in self.module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse)
        self._sparse = {table.weight: None for table in tables}  # type: ignore[misc]
        trained = [p for p in named if (_is_trained(p) or p in self._bucket_of) and p not in self._sparse]
        trained.reverse()  # About the order in which gradients arrive.
        runs = dist._compute_bucket_assignment_by_size([*trained], [self.bucket_bytes])[0] if trained else []
        self._buckets = [Bucket([trained[place] for place in run], index) for index, run in enumerate(runs)]
        self._bucket_of = {parameter: bucket for bucket in self._buckets for parameter in bucket.parameters()}
        self._frozen = [p for p in named if p not in self._bucket_of and p not in self._sparse]
        for parameter in trained:
            wanted = parameter.requires_grad  # A toggled optimizer may have it switched off just now.
            self._handles.enter_context(parameter.requires_grad_().register_post_accumulate_grad_hook(self._arrived))
            parameter.requires_grad_(wanted)

    def cover(self, parameters: Sequence[Tensor]) -> None:
        """Take in parameters that were added to the module, or put in the place of others, since the last call."""
        if any(_is_trained(p) and p not in self._bucket_of and p not in self._sparse for p in parameters):
            self._build()

    def begin(self, *, sync: bool) -> None:
        self.cover(self._frozen)
        if not all(bucket.fits() for bucket in self._buckets):
            self._build()
        if self._user_hooks.hold(self._bucket_of) and not sync:
            self.group.barrier("hooks on accumulated gradients, which every rank must have")
            sync = True
        self._sync = sync
        self._phase = _Phase.BACKWARD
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

    # During the backward

    @contextmanager
    def overlapping(self, correction: Callable[[], Correction]) -> Iterator[None]:
        self._arrivals.clear()
        self._collectives = 0
        self._phase = _Phase.OVERLAPPED
        self._correction = correction
        try:
            with attributes_set(self.group, {"before_collective": self._before_collective}):
                yield
            self._send_while(lambda _: True)
        finally:
            self._correction = None
        if self._arrive_once is None and self._arrivals:
            self._arrive_once = True

    def _arrived(self, parameter: Any) -> None:
        self.stray |= self._phase is _Phase.IDLE
        if self._correction is None:
            return
        bucket = self._bucket_of[parameter]
        bucket.missing -= 1
        bucket.filled_after = self._collectives
        self.are_late |= bucket.has_left
        if parameter in self._arrivals:
            self._arrive_once = False
        self._arrivals.add(parameter)
        if self._arrive_once:
            self._send_while(lambda bucket: not bucket.missing and self._has_reached_place(bucket))

    def _before_collective(self) -> None:
        self._send_while(self._has_reached_place)
        self._collectives += 1

    def _has_reached_place(self, bucket: Bucket) -> bool:
        place = bucket.leaves_after
        return not self.group.runs_ahead or (place is not None and place <= self._collectives)

    def _send_while(self, is_due: Callable[[Bucket], bool]) -> None:
        assert self._correction is not None
        while self._sent < len(self._active) and is_due(self._active[self._sent]):
            self._send_next(self._correction())

    # After it

    def discard(self) -> None:
        for parameter in (*self._bucket_of, *self._sparse):
            parameter.grad = None

    def finish(self, corrections: Sequence[Correction], *, some_are_late: bool = False) -> None:
        (correction,) = corrections
        has_no_place = any(bucket.leaves_after is None for bucket in self._active)
        if self.group.runs_ahead and self._phase is _Phase.OVERLAPPED and (some_are_late or has_no_place):
            self._agree_on_places()
        if some_are_late:
            self._prepare_to_send_again(correction)
        while self._sent < len(self._active):
            self._send_next(correction)
        self._exchange_sparse(correction)
        self._receive(correction)
        self._phase = _Phase.IDLE
        self.are_late = False
        self._unsynced = not self._sync
        self._user_hooks.run()

    def complete(self) -> None:
        if self._unsynced:
            self.begin(sync=True)
            self._user_hooks.drop()
            self.finish([Correction(0.0, False)])

    def _agree_on_places(self) -> None:
        by_rank = self.group.exchange(_TAG, [bucket.filled_after for bucket in self._active])
        for bucket, places in zip(self._active, zip(*by_rank)):
            bucket.leaves_after = max(bucket.leaves_after or 0, *places)

    def _prepare_to_send_again(self, correction: Correction) -> None:
        """What has been exchanged becomes the held gradient, and what came late the fresh one."""
        late = {parameter: parameter.grad for bucket in self._active for parameter in bucket.parameters()}
        for parameter in late:
            parameter.grad = None
        self._receive(correction)
        for bucket in self._active:
            bucket.hold()
        for parameter, gradient in late.items():
            parameter.grad = gradient
        self._sent = 0

    def _receive(self, correction: Correction) -> None:
        for bucket in self._active:
            if bucket.arrive is not None:
                bucket.arrive()
            bucket.arrive = None
            if not correction.counted:  # A GPU has filled the bucket before the host knew.
                bucket.used = list(bucket.held)
        # Reading the flags waits for the device, which only a rank that lacks a gradient has to do.
        unsure = [bucket for bucket in self._active if self._sync and bucket.lacks_a_gradient()]
        flags = iter(torch.cat([bucket.flags.real for bucket in unsure]).tolist() if unsure else ())
        for bucket in self._active:
            bucket.publish([next(flags) for _ in bucket.used] if bucket in unsure else bucket.used)

    # One bucket

    def _send_next(self, correction: Correction) -> None:
        bucket = self._active[self._sent]
        ranks = self.group.size
        self._sent += 1
        bucket.has_left = True
        if self._sync and self.hook is None:  # The ranks' buckets are about to be summed.
            bucket.fill(1 / ranks, *correction)
        else:  # They stay, or go to a hook that averages them.
            bucket.fill(1, correction.factor * ranks, correction.counted)
        if not self._sync:
            return
        bucket.write_flags(correction.counted)
        if self.hook is None:
            bucket.arrive = self.group.start_gradient_sum(bucket.flat, self.compression)
        else:
            bucket.arrive = self._run_hook(self.hook, bucket)

    def _run_hook(self, hook: CommunicationHook, bucket: Bucket) -> Callable[[], None]:
        bucket.set_buffer(bucket.values)
        flags_arrive = self.group.start_gradient_sum(bucket.flags, None)
        future = hook(bucket)

        def arrive() -> None:
            flags_arrive()
            with self.group.waiting(_TAG):
                future.wait()
            bucket.values.copy_(future.value())

        return arrive

    def _exchange_sparse(self, correction: Correction) -> None:
        """Add up sparse gradients. That happens after every backward, so a held one is the same on all ranks."""
        for parameter, total in self._sparse.items():
            fresh = parameter.grad if correction.counted and correction.factor else None
            mine = None if fresh is None else (fresh.coalesce() * correction.factor).cpu()
            for part in self.group.exchange(_TAG, mine):
                if part is not None:
                    total = part.to(parameter.device) if total is None else total + part.to(parameter.device)
            parameter.grad = total

    def close(self) -> None:
        self._user_hooks.drop()
        self._handles.close()
