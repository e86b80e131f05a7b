"""The view: the sliced tensors and pending sums of one global batch."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from enum import Enum, auto

from torch import Tensor

from lightning_dpx.comm.group import VIEW
from lightning_dpx.comm.rank import Forward, Rank
from lightning_dpx.errors import IdleDevicesWarning, Notes, ViewError
from lightning_dpx.view import origins
from lightning_dpx.view.aliases import AliasTracker
from lightning_dpx.view.pending import Sums
from lightning_dpx.view.replicate import Description, Key, by_key, describe, replicate
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows
from lightning_dpx.view.wrapper import LiveTensors

__all__ = ["Sliced", "State", "View"]

_MUCH = 2**20  # Elements in one gather, from which it is said.


class State(Enum):
    """The life of a view, in this order."""

    SHARDED = auto()  # Each rank works on its own rows.
    REPLICATED = auto()  # All live tensors have been gathered, and no operation needs the other ranks.
    CLOSED = auto()  # The step has ended.


class View:
    """The sliced tensors and pending sums of one global batch, from its transfer to the end of its step."""

    def __init__(self, rank: Rank, notes: Notes) -> None:
        # Its exchanges are no part of the step's own account of its slice.
        self.rank = Rank(rank.group, rank.device, rank.module, forward=Forward())
        self.group = rank.group
        self.notes = notes
        self.live: LiveTensors[Sliced] = LiveTensors()
        self.state = State.SHARDED
        self.aliases = AliasTracker()
        self.sums = Sums(rank.group, self.aliases)
        self.names = origins.of_weights(rank) if rank.group.size > 1 else None  # Only processes need origins.
        self.on_gather: Callable[[Tensor], None] | None = None
        self.has_hooks = False  # On sliced tensors. They may keep a gradient.
        self.late_hooks = 0  # Added once the view was replicated, when the ranks may have parted ways.
        self.retained: list[Tensor] = []  # Plain tensors on which `retain_grad` was called.
        self.start: Tensor | None = None  # Of the step's backward, until that runs.
        self.backwards = 0  # That are running. They work on local rows, also in a replicated view.

    @property
    def is_replicated(self) -> bool:
        return self.state is State.REPLICATED

    @property
    def is_closed(self) -> bool:
        return self.state is State.CLOSED

    @contextlib.contextmanager
    def running_backward(self) -> Iterator[None]:
        self.backwards += 1
        try:
            yield
        finally:
            self.backwards -= 1

    @property
    def may_keep_rows(self) -> bool:
        """Whether something that holds only this rank's rows may outlive the step, and so has to be gathered."""
        return self.has_hooks or bool(self.live.alive())

    def check_open(self) -> None:
        if self.is_closed:
            raise ViewError("This tensor holds one rank's rows of a batch whose step has ended.")

    def note_gather(self, doing: str, full: Tensor, rows: Rows) -> None:
        if self.on_gather is not None:
            self.on_gather(full)
        if len(rows.sizes) > 1 and full.numel() >= _MUCH:
            self.notes.warn(
                f"gathering for {doing}",
                f"The global view gathers a tensor of shape {list(full.shape)} for {doing}, and then works on all of "
                "it. The result is the same, but this bounds the speed-up.",
                IdleDevicesWarning,
            )

    def gather_live_tensors(self, doing: str) -> bool:
        """Gather every tensor that is still alive. From here on no operation needs the other ranks.

        False if some are alive on some ranks only. Those stand for their own rows from here on.
        """
        if self.state is not State.SHARDED or self.backwards:
            return True
        self.sums.resolve()
        self.aliases.catch_up()
        are_alike = self.gather_again(doing)
        self.state = State.REPLICATED
        return are_alike

    def gather_again(self, doing: str) -> bool:
        """Gather the live tensors and their gradients. A backward adds to both, so this follows each one."""
        alive, by_rank = self._alive(doing)
        if not _have_same_keys(by_rank):  # The garbage collector may have been quicker on some ranks.
            alive.clear()
            gc.collect()
            alive, by_rank = self._alive(doing)
        everywhere = [key for key in by_rank[0] if all(key in theirs for theirs in by_rank)]
        replicate([(alive.pop(key), by_rank[0][key]) for key in everywhere], self.aliases, doing)
        for tensor in alive.values():
            if tensor.replica is None:
                tensor.replica = tensor.local
        return _have_same_keys(by_rank)

    def _alive(self, doing: str) -> tuple[dict[Key, Sliced], list[dict[Key, Description]]]:
        """This rank's tensors, and every rank's descriptions."""
        alive = by_key(self.live.alive())
        described = {key: describe(tensor) for key, tensor in alive.items()}
        return alive, self.group.exchange(f"{VIEW} gathering for {doing}", described)

    def close(self) -> None:
        """End the step, and turn what has been gathered into plain tensors, in place."""
        self.sums.close()
        self.state = State.CLOSED
        self.aliases = self.sums.aliases = AliasTracker()
        self.retained = []
        self.start = None
        survivors = self.live.alive()
        self.live.forget()
        for tensor in survivors:
            if tensor.replica is not None:
                is_leaf = tensor.replica.is_leaf or (tensor.keeps_gradient and tensor.local.is_leaf)
                tensor.become(tensor.replica, tensor.replica_gradient(), is_leaf=is_leaf)


def _have_same_keys(by_rank: list[dict[Key, Description]]) -> bool:
    return all(theirs.keys() == by_rank[0].keys() for theirs in by_rank)
