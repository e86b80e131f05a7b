"""The one interface through which ranks talk, whether they are processes or threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lightning_dpx.comm.packed_sums import PackedSums
from lightning_dpx.errors import OutOfStepError

T = TypeVar("T")

SAVING = "saving a checkpoint"
BATCH_NORM = "BatchNorm layer"
VIEW = "the global view's"
UNBUILT = "without having reached the lazy layers"


class Group(ABC):
    """The ranks of a run, and the exchanges among them.

    Every exchange carries a tag that says what the rank is doing. Ranks that arrive with different tags get an error
    that explains it, in place of a hang or of each other's data.
    """

    rank = 0
    size = 1
    broken = False  # After a rank has failed.
    has_spoiled_weights = False  # By an optimizer step on gradients whose exchange that failure cut short.
    runs_ahead = False  # Collectives of GPU tensors are only queued, and the host goes on.
    agrees_before_collectives = False  # A rank may drop out, so even those wait until all ranks have come.
    serve: Callable[[Sequence[Any]], object] | None = None  # Runs what the ranks ask for. See `ControlGroup.ask`.
    before_next_exchange: Callable[[], None] | None = None  # An exchange that the other ranks may be waiting in.

    @abstractmethod
    def start(self, tag: str, value: T) -> Callable[[], list[T]]:
        """Begin an exchange. The returned function waits for it and gives each rank's value."""

    def exchange(self, tag: str, value: T) -> list[T]:
        return self.start(tag, value)()

    def barrier(self, tag: str) -> None:
        self.exchange(tag, None)

    def are_alike(self, tag: str, value: object) -> bool:
        return self.exchange(tag, value).count(value) == self.size

    def broadcast(self, tag: str, value: T, source: int = 0) -> T:
        return cast(T, self.exchange(tag, value if self.rank == source else None)[source])

    def gather_to_first(self, tag: str, value: T) -> list[T]:
        """Like ``exchange`` for values too large to give to everyone: only rank 0 gets them."""
        values = self.exchange(tag, value)
        return values if self.rank == 0 else []

    def all_to_all(self, tag: str, messages: Sequence[bytes]) -> list[bytes]:
        """Send one to each rank, and get one from each."""
        return [theirs[self.rank] for theirs in self.exchange(tag, messages)]

    def start_reduction(self, tag: str, packed: PackedSums) -> Callable[[], PackedSums]:
        """Like ``start``, and gives the ranks' sums merged."""
        receive = self.start(tag, packed)
        return lambda: PackedSums.of_all(receive())

    def all_gather(self, tag: str, tensor: Tensor) -> Tensor:
        """Stack the ranks' tensors, which have one shape."""
        return torch.stack([part.to(tensor.device) for part in self.exchange(tag, tensor)])

    def reduce_scatter(self, tag: str, stacked: Tensor) -> Tensor:
        """Sum the ranks' stacks and keep this rank's row: the transpose of ``all_gather``."""
        return torch.stack([part[self.rank].to(stacked.device) for part in self.exchange(tag, stacked)]).sum(0)

    def swap_rows(self, tag: str, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each rank in turn its count of ``rows``, and join those that arrive: an all-to-all of uneven parts."""
        return torch.cat([theirs[self.rank].to(rows.device) for theirs in self.exchange(tag, rows.split(list(sent)))])

    def start_all_reduce(self, tag: str, tensor: Tensor) -> Callable[[], Tensor]:
        """Begin to sum the ranks' tensors. The group may overwrite this one."""
        total = self.all_gather(tag, tensor).sum(0, dtype=tensor.dtype)
        return lambda: total

    def wait_for_gpu(self, tag: str, event: torch.cuda.Event) -> None:
        """Wait for an event. Call it right before the exchange with this tag."""
        event.synchronize()


class SoloGroup(Group):
    """A group of one rank."""

    def start(self, tag: str, value: T) -> Callable[[], list[T]]:
        return lambda: [value]


def check_tags(tags: Sequence[str]) -> None:
    """Raise unless all ranks are doing the same."""
    if len(set(tags)) == 1:
        return
    ranks: dict[str, list[int]] = {}
    for rank, tag in enumerate(tags):
        ranks.setdefault(tag, []).append(rank)
    where = "; ".join(f"rank {', '.join(map(str, own[:8]))}: {tag}" for tag, own in ranks.items())
    error = OutOfStepError(f"The ranks are out of step ({where}). {remedy_for(tags)}")
    error.tags = tags
    raise error


def remedy_for(tags: Sequence[str]) -> str:
    if SAVING in tags:
        return (
            "trainer.save_checkpoint must be called on every rank, although only rank 0 writes. Move the call out of "
            "`if trainer.is_global_zero`."
        )
    if any(tag.startswith(VIEW) for tag in tags):
        return (
            "Under the global view, all ranks must do the same with the batch's tensors. Code for one rank must ask "
            "for it in the step, as with `if self.trainer.is_global_zero`, and not from a value kept earlier. Or pass "
            'view="slice".'
        )
    if any(tag.startswith(BATCH_NORM) for tag in tags):
        return (
            "Statistics over the global batch need every rank to reach the same BatchNorm layers. Run the layer on "
            'every slice, or pass batch_norm="per_device".'
        )
    if any(UNBUILT in tag for tag in tags):
        return "A lazy layer must get its first input on all ranks at once. Run one batch through it in setup()."
    return (
        "Every rank must make the same calls in the same order. Look for code that only some ranks run, and that "
        "calls manual_backward, gather_batch, all_gather, a metric's compute(), a barrier or trainer.log_dir."
    )
