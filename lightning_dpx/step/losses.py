"""What a step's loss is, and what becomes of one that is not finite."""

import math
from collections import deque
from collections.abc import Mapping

from torch import Tensor

from lightning_dpx.devices import HostCopy
from lightning_dpx.errors import ConfigurationError, NonFiniteLossError, warn
from lightning_dpx.options import Options
from lightning_dpx.sync.report import Outcome

_FIRST_WARNINGS = 5  # After these, only every power of two is said.


def loss_of(output: object) -> Tensor | None:
    """The loss in what ``training_step`` has returned."""
    if output is None:
        return None
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor):
        raise ConfigurationError(
            f"training_step returned a {type(output).__name__}. In automatic optimization it must return the loss, a "
            'dict with the key "loss", or None.'
        )
    return loss


class NonFiniteLosses:
    """Counts a run's NaN and infinite losses, and raises or warns as ``on_nonfinite`` says."""

    def __init__(self, options: Options, *, speaks: bool) -> None:
        self._policy = options.on_nonfinite
        self._speaks = speaks
        self._count = 0
        self._unread: deque[tuple[HostCopy, int, int]] = deque()

    def check(self, outcome: Outcome, step: int, epoch: int) -> None:
        if isinstance(outcome.loss, Tensor):
            self._unread.append((HostCopy([outcome.loss.sum()]), step, epoch))
            self.catch_up(waits=False)
        elif outcome.nonfinite:
            others = f", and on {outcome.nonfinite - 1} more slices or micro-batches" * (outcome.nonfinite > 1)
            self._report(outcome.loss, step, epoch, f"rank {outcome.first_nonfinite_rank}{others}")

    def catch_up(self, *, waits: bool) -> None:
        """Check the losses that have reached the host. One GPU never waits for its own, so its warning comes late."""
        while self._unread and (waits or self._unread[0][0].has_arrived()):
            copy, step, epoch = self._unread.popleft()
            (loss,) = copy.wait()
            if not math.isfinite(loss):
                self._report(loss, step, epoch, "rank 0")

    def _report(self, loss: float | None, step: int, epoch: int, where: str) -> None:
        message = f"The loss is {loss} at step {step} (epoch {epoch}) on {where}."
        if self._policy == "error":
            raise NonFiniteLossError(f'{message} Check that batch and the learning rate, or pass on_nonfinite="skip".')
        self._count += 1
        if self._speaks and (self._count <= _FIRST_WARNINGS or self._count.bit_count() == 1):
            action = "All ranks skip it." if self._policy == "skip" else 'on_nonfinite="skip" would leave it out.'
            warn(f"{message} That makes {self._count} in this run. {action}")
