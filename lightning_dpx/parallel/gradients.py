"""How the gradients of one backward become those of the global batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from lightning_dpx.comm.rank import current_rank
from lightning_dpx.parallel.hooks import DeferredHooks
from lightning_dpx.sync.report import Correction


class Gradients(ABC):
    """Turns the gradients of each rank's backward into those of the global batch.

    Earlier gradients are kept aside during a backward, so that the correction touches the fresh ones alone.
    """

    can_overlap = False
    bucket_bytes: int | None = None  # If they leave in buckets.
    are_late = False  # Some have come after their turn to leave.

    @abstractmethod
    def begin(self, *, sync: bool) -> None:
        """Call before a global batch's first backward."""

    def begin_uncorrected(self, *, sync: bool) -> None:
        """``begin``, for a backward whose gradients will be neither corrected nor discarded."""
        self.begin(sync=sync)

    def overlapping(self, correction: Callable[[], Correction]) -> AbstractContextManager[None]:
        """For the last backward: a gradient that arrives in here is complete, and may leave at once."""
        return nullcontext()

    @abstractmethod
    def discard(self) -> None:
        """Drop the fresh gradients, to run the batch again."""

    @abstractmethod
    def finish(self, corrections: Sequence[Correction], *, some_are_late: bool = False) -> None:
        """Leave the result in ``.grad``. There is a correction for each rank of this process."""

    def add(self, fresh: Mapping[Tensor, Tensor], *, sync: bool) -> None:
        """Take in this rank's terms of gradients that were computed earlier, in the place of a backward."""
        self.begin(sync=sync)
        for parameter, gradient in fresh.items():
            parameter.grad = gradient
        self.finish([Correction(1.0, True)])

    def complete(self) -> None:  # noqa: B027
        """Exchange whatever accumulated without ``sync``. Every rank must call it."""


class LocalGradients(Gradients):
    """The gradients of one process, where the first rank's parameters collect those of all ranks."""

    def __init__(self, parameters: Callable[[], list[Sequence[nn.Parameter]]]) -> None:
        """``parameters`` gives each parameter as the ranks' copies of it."""
        self._parameters = parameters
        self._held: list[tuple[Sequence[nn.Parameter], Tensor | None]] = []
        self._user_hooks = DeferredHooks()

    def begin(self, *, sync: bool) -> None:
        self._held = [(copies, copies[0].grad) for copies in self._parameters()]
        rank = current_rank()
        in_pieces = rank is not None and rank.micro_batched
        # Where one backward gives all of a gradient, a hook runs within it, and may free that at once.
        self._user_hooks.hold(
            copies[0] for copies, held in self._held if in_pieces or len(copies) > 1 or held is not None
        )
        for copies, held in self._held:
            if held is not None:
                copies[0].grad = None

    def begin_uncorrected(self, *, sync: bool) -> None:
        """Autograd accumulates as it does under stock Lightning, which spares each step a walk over the model."""
        self._held = []
        self._user_hooks.drop()

    def discard(self) -> None:
        for copies, _ in self._held:
            for parameter in copies:
                parameter.grad = None

    def finish(self, corrections: Sequence[Correction], *, some_are_late: bool = False) -> None:
        are_right = len(corrections) == 1 and type(corrections[0].factor) is float and corrections[0] == (1.0, True)
        for copies, total in self._held:
            if are_right and total is None:
                continue
            for parameter, (factor, counted) in zip(copies, corrections):
                fresh = parameter.grad
                parameter.grad = None
                if fresh is None or not counted:
                    continue
                fresh = fresh.to(copies[0].device)
                if total is None:
                    total = fresh if factor == 1 else fresh.mul_(factor) if factor else fresh.zero_()
                elif factor:
                    total = total.add_(fresh, alpha=float(factor))
            copies[0].grad = total
        self._held = []
        self._user_hooks.run()
