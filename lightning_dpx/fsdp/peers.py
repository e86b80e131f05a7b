"""Ask the other ranks for a collective on shards. They join in from whichever exchange they have reached.

So ranks need not run the same layers: in prediction, with dealt batches, or where rank 0 alone reads a weight. While
they do run the same, all ask alike, and that costs one frame on the host.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch

from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.errors import DPXError, OutOfStepError
from lightning_dpx.patching import attributes_set

TAG = "exchanging shards"


class Subject(Protocol):
    """What a request is about: a sharded tensor, or a unit of weights."""

    number: int  # The same on all ranks.

    @property
    def state(self) -> object:
        """What the ranks must agree on, for their shards to belong together."""


class Request(NamedTuple):
    """A collective that a rank needs."""

    task: Callable[..., Any]  # All ranks call it with the subjects, a `Turn`, and the arguments.
    numbers: tuple[int, ...]
    states: tuple[object, ...]
    arguments: tuple[object, ...]
    can_wait: bool  # It lets other requests go first, so that more ranks come to make it too.


class Turn(NamedTuple):
    """This rank's part in a task."""

    is_asking: bool
    all_ask: bool
    own: Any = None  # What it has brought along, if it is asking.


class Peers:
    """This process's side of the requests. Shards outlive a Trainer call and its group, so there is one a process."""

    group: ProcessGroup

    def __init__(self) -> None:
        self.in_step = False  # All ranks run the same operations, so a new tensor may be sharded too.
        self._subjects: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._count = 0

    def use(self, group: ProcessGroup) -> None:
        """Make and serve requests in this group from now on."""
        self.group = group
        group.serve = self._serve

    def count_alike(self) -> None:
        """Call on all ranks after a failure, in which some may have made subjects that others have not."""
        self._count = max(self.group.exchange("numbering shards", self._count))

    def add(self, subject: Subject) -> int:
        """Give a new subject its number. All ranks make theirs in one order."""
        self._count += 1
        self._subjects[self._count] = subject
        return self._count

    def pass_on(self, old: Subject, new: Subject) -> None:
        """Swap two subjects' numbers."""
        old.number, new.number = new.number, old.number
        self._subjects.update({old.number: old, new.number: new})

    def ask(
        self,
        task: Callable[..., Any],
        subjects: Sequence[Subject],
        *args: object,
        own: object = None,
        can_wait: bool = False,
    ) -> Any:
        """Run a task on all ranks, and return its result on this one."""
        if self.group.broken:
            raise DPXError(
                "This tensor is sharded, and the run has failed, so the other ranks' rows are out of reach. Load the "
                "model from the latest checkpoint."
            )
        numbers, states = tuple(each.number for each in subjects), tuple(each.state for each in subjects)
        request = Request(task, numbers, states, args, can_wait)
        results: list[Any] = []
        while not results:
            results = self._serve(self.group.ask(repr((task.__qualname__, *request[1:])), request), own)
        return results[0]

    def _serve(self, by_rank: Sequence[Request | None], own: object = None) -> list[Any]:
        """Run the ranks' tasks. Returns a list with the result of this rank's, if that was among them."""
        group = self.group
        requests = [each for each in dict.fromkeys(by_rank) if each is not None]
        results = []
        with attributes_set(group, {"before_next_exchange": None}), torch.inference_mode(False), torch.no_grad():
            due = [each for each in requests if not each.can_wait] or requests
            subjects = [[self._subjects.get(number) for number in each.numbers] for each in due]
            all_ask = by_rank.count(by_rank[0]) == len(by_rank)
            if not all_ask:
                self._require_alike(due, subjects, by_rank)
            for request, found in zip(due, subjects):
                is_asking = request == by_rank[group.rank]
                result = request.task(found, Turn(is_asking, all_ask, own if is_asking else None), *request.arguments)
                results += [result] * is_asking
        return results

    def _require_alike(self, due: Sequence[Request], subjects: Sequence[Any], by_rank: Sequence[object]) -> None:
        states = [tuple(None if each is None else each.state for each in found) for found in subjects]
        if all(self.group.exchange(TAG, states == [request.states for request in due])):
            return
        asking = [rank for rank, request in enumerate(by_rank) if request is not None]
        raise OutOfStepError(
            f"The ranks {asking[:8]} read a sharded weight, gradient or optimizer state that not all ranks have "
            "changed alike. Under dpx_fsdp, make each write to one on all ranks. If only some ranks read it before a "
            "write, call trainer.strategy.barrier() between the two."
        )


PEERS = Peers()
