"""The view: the sliced tensors and pending sums of one global batch."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_dpx.comm.group import VIEW, SoloGroup
from lightning_dpx.comm.rank import Forward, Rank
from lightning_dpx.errors import Notes, ViewError
from lightning_dpx.sync.batch_statistics import global_batch_norm
from lightning_dpx.view import origins, rejoining, rng
from lightning_dpx.view.agreement import ReplicatedOperands
from lightning_dpx.view.aliases import AliasTracker
from lightning_dpx.view.cut_policy import CutPolicy
from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.pending import Sums
from lightning_dpx.view.replicate import Description, Key, by_key, describe, replicate
from lightning_dpx.view.sliced import Sliced, cut_from
from lightning_dpx.view.split import Rows, Split, even_rows
from lightning_dpx.view.subclasses import release_carriers
from lightning_dpx.view.wrapper import LiveTensors

_KERNELS: WeakKeyDictionary[Notes, dict[object, Any]] = WeakKeyDictionary()


class State(Enum):
    """The life of a view."""

    SHARDED = auto()  # Each rank works on its own rows.
    # All live tensors have been gathered, so that the ranks may part ways. Meeting at a layer ends that.
    REPLICATED = auto()
    CLOSED = auto()  # The step has ended.


class View:
    """The sliced tensors and pending sums of one global batch, from its transfer to the end of its step."""

    is_traced = False  # Its tensors are fakes, on which the rules are traced for a compiler.
    bucket_bytes: int | None = None  # If gradients leave in buckets during the backward.
    # While the step's code runs:
    layer_inputs: Any = None  # See layer_inputs.py.
    meter: Any = None  # In a stage's first step. See meter.py.
    eager_only: Sequence[Callable[[], contextlib.AbstractContextManager[None]]] = ()  # Each hides one of those two.

    def __init__(self, rank: Rank, notes: Notes, devices: Sequence[torch.device] = ()) -> None:
        """``devices`` are given where this process drives several."""
        # Its exchanges are no part of the step's own account of its slice.
        self.rank = Rank(rank.group, rank.device, rank.module, forward=Forward())
        self.group = rank.group
        self.devices = tuple(devices)
        self.notes = notes
        self.live: LiveTensors[Sliced] = LiveTensors()
        self.state = State.SHARDED
        self.aliases = AliasTracker()
        self.sums = Sums(rank.group, self.aliases)
        self.policy = CutPolicy()
        self.repeated: dict[int, Split] = {}  # By length, where rows are repeated, as for beams. A cut follows these.
        self.uneven: dict[int, Rows] = {}  # By length, where the batch has a better cut than the even one.
        self.names = origins.of_weights(rank) if rank.group.size > 1 else None  # Only processes need origins.
        self.operands: ReplicatedOperands | None = None  # While they are being compared between the ranks.
        self.fallbacks = 0  # Operations so far that have run on gathered operands.
        self.recorder: Any = None  # While it writes down what a rule does. See recorder.py.
        self.is_in_rule = False
        self.is_in_forward = False
        self._thread = threading.get_ident()
        self.backwards = 0  # That are running.
        self.followed_backwards = 0  # Of those, how many are in a custom function's backward, which the view follows.
        self.accumulations = 0  # The user's own backwards so far.
        self.leaves: dict[int, bool] = {}  # Of the running backwards, by `id`, and whether a hook sums their gradient.
        self.start: Tensor | None = None  # Of the step's backward, until that runs.
        self.retained: list[Tensor] = []  # Plain tensors on which `retain_grad` was called.
        self.has_hooks = False  # On sliced tensors. They may keep a gradient.

        # For custom functions and kernels:
        self.is_in_function = False  # In a forward, which its backward may run again.
        self.may_cut = True  # Not within a kernel that runs on all rows.
        self.is_local = False  # A declared kernel is running on a device's rows, as plain tensors.

        # Once code has asked for its rank:
        self.has_replicas = False
        self.late_hooks = 0  # Added while the ranks may have parted ways.
        self.solo: View | None = None  # Takes the cuts if they have. It is a view of one device, on each rank.
        self.is_solo = False
        self.parted_graphs: set[object] = set()  # Compiled ones that have begun while the view was replicated.

    @property
    def is_replicated(self) -> bool:
        return self.state is State.REPLICATED

    @property
    def is_closed(self) -> bool:
        return self.state is State.CLOSED

    @property
    def is_in_engine(self) -> bool:
        """Whether autograd is at work, with this rank's own gradients."""
        return self.backwards > self.followed_backwards

    @property
    def owns_this_thread(self) -> bool:
        """Whether the running code is the step's. A GPU's backward has a thread of its own."""
        return bool(self.backwards) or threading.get_ident() == self._thread

    @property
    def kernels(self) -> dict[object, Any]:
        """What this run has found out about its kernels."""
        return _KERNELS.setdefault(self.notes, {})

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

    def compare_operands(self) -> None:
        """From here to the end of the forward, check that the ranks have the plain operands alike."""
        if self.names is not None and self.operands is None:
            self.operands = ReplicatedOperands(self.names)

    # For the rules, which may be recorded

    def refuse_recording(self) -> None:
        """Call before doing something that a recorder would miss."""
        if self.recorder is not None:
            self.recorder.refuse()

    def record(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a call that a recorder is to write down as one, whatever it does within."""
        return func(*args, **kwargs) if self.recorder is None else self.recorder.record(func, *args, **kwargs)

    def is_arange(self, x: Tensor) -> bool:
        """Whether a plain tensor is known to count up from 0. The host does not read one on a GPU, as it would wait."""
        return x.is_cpu and torch.equal(x.flatten(), torch.arange(x.numel(), device="cpu"))

    def start_draw(self) -> rng.Draw:
        """Begin a new sequence of random integers."""
        if not self.devices:
            return partial(self.record, rng.draw_anew)
        return partial(rng.draw, rng.draw_key())

    def batch_norm(self, x: Sliced, *running: Any, **arguments: Any) -> list[Tensor]:
        """``F.batch_norm`` in training, for each of this process's devices."""
        self.refuse_recording()
        return global_batch_norm(self.rank, x.tag("BatchNorm"), parts_of(x.local), *running, **arguments)

    # Cutting

    def rows_of(self, length: int) -> Rows:
        """How a dimension of this length is shared between the devices."""
        if self.group.size > 1:
            self.refuse_recording()  # Another batch may have another answer.
        if length in self.uneven:
            return self.uneven[length]
        return even_rows(length, len(self.devices) or self.group.size, self.group.rank, self.devices)

    def cut(self, x: Tensor, dim: int) -> Sliced:
        """Cut a replicated tensor that the user's code may still use. A write to the result is refused."""
        repeated = self.repeated.get(x.shape[dim]) if self.repeated else None
        split = Split(dim, self.rows_of(x.shape[dim])) if repeated is None else repeated.at(dim)
        if self.operands is not None:
            self.operands.note([x], self.sums.origin)
        self.policy.note_length(split.length)
        sliced = cut_from(x, split.take(x), split, self)
        self.aliases.forbid_writes(sliced.local)
        return sliced

    def to_cut_in(self) -> "View":
        """The view that shares the work from this layer on: this one, unless the ranks have parted ways."""
        if self.state is State.SHARDED:
            return self
        is_due = self.group.before_next_exchange is not None
        if self.group.size == 1 or (is_due and rejoining.meet_at_layer(self.group, self.rank.device)):
            self.state = State.SHARDED
            self.compare_operands()
            return self
        if self.solo is None:  # With plain tensors, the draws would differ from those of one device.
            self.solo = View(Rank(SoloGroup(), self.rank.device, self.rank.module), self.notes)
            self.solo.policy = self.policy
            self.solo.is_solo = self.solo.has_replicas = True
        return self.solo.to_cut_in()

    # Gathering

    def gather_live_tensors(self, doing: str) -> bool:
        """Gather every tensor that is still alive, so that no operation needs the other ranks.

        False if some are alive on some ranks only. Those stand for their own rows from here on.
        """
        if self.is_closed or self.backwards:
            return True
        self.policy.note_gather()
        if self.is_replicated:
            return self.solo is None or self.solo.gather_live_tensors(doing)
        self.sums.resolve()
        self.aliases.catch_up()
        are_alike = self.gather_again(doing)
        self.state = State.REPLICATED
        self.has_replicas = True
        if self.is_in_forward and self.group.size > 1:
            self.group.before_next_exchange = partial(rejoining.meet_elsewhere, self.group)
        return are_alike

    def gather_again(self, doing: str) -> bool:
        """Gather the live tensors and their gradients. A backward adds to both, so this follows each one."""
        if self.solo is not None:
            self.solo.gather_again(doing)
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
        if self.solo is not None:
            self.solo.gather_live_tensors("what outlives the step")
            self.solo.close()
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
        if survivors:
            release_carriers()


def _have_same_keys(by_rank: list[dict[Key, Description]]) -> bool:
    return all(theirs.keys() == by_rank[0].keys() for theirs in by_rank)
