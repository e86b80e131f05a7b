"""What a step's loss is, what it was averaged over, and what becomes of one that is not finite."""

import math
from collections import deque
from collections.abc import Mapping

from torch import Tensor

from lightning_dpx.data.sliced_loader import MicroBatch
from lightning_dpx.devices import HostCopy
from lightning_dpx.errors import ConfigurationError, NonFiniteLossError, warn
from lightning_dpx.exact.denominator import Term, read_terms
from lightning_dpx.exact.step_report import Outcome
from lightning_dpx.options import Options

_FIRST_WARNINGS = 5  # After these, only every power of two is said.


def loss_of(output: object) -> Tensor | None:
    if output is None:
        return None
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor):
        raise ConfigurationError(
            f"training_step returned a {type(output).__name__}. In automatic optimization it must return the loss, a "
            'dict with the key "loss", or None.'
        )
    return loss


def terms_of(
    loss: Tensor | None, output: object, micro_batch: MicroBatch, options: Options, *, is_whole: bool
) -> list[Term]:
    """What the loss was averaged over: the option, else the step's key, else the graph, else the samples."""
    if loss is None or not micro_batch.rows:
        return []
    if options.loss_weight == "sum":
        return [Term("sum", 1)]
    if callable(options.loss_weight):
        weight = options.loss_weight(micro_batch.batch)
    elif isinstance(output, Mapping) and "loss_weight" in output:
        weight = output["loss_weight"]
    elif is_whole:  # The whole global batch has nothing to be weighed against.
        return [Term("rows", micro_batch.rows)]
    elif loss.numel() == 1:
        return read_terms(loss, micro_batch.rows)
    else:
        return [Term("unknown", micro_batch.rows)]
    if isinstance(weight, str) or not hasattr(weight, "__float__") or math.prod(getattr(weight, "shape", ())) != 1:
        raise ConfigurationError(f"loss_weight must be one number, the loss's denominator, and got {weight!r}.")
    return [Term("given", weight if isinstance(weight, Tensor) else float(weight))]


class NonFiniteLosses:
    """Counts a run's NaN and infinite losses, and raises or warns as ``on_nonfinite`` says."""

    def __init__(self, options: Options, *, speaks: bool) -> None:
        self._policy = options.on_nonfinite
        self._speaks = speaks
        self._count = 0
        self._unread: deque[tuple[HostCopy, int, int]] = deque()

    def check(self, outcome: Outcome, step: int, epoch: int) -> None:
        shares = outcome.shares
        if outcome.unread_loss is not None:
            self._unread.append((HostCopy([outcome.unread_loss.sum()]), step, epoch))
            self.catch_up(waits=False)
        elif shares.nonfinite:
            others = f", and on {shares.nonfinite - 1} more slices or micro-batches" * (shares.nonfinite > 1)
            self._report(shares.loss, step, epoch, f"rank {shares.first_nonfinite_rank}{others}")

    def catch_up(self, *, waits: bool) -> None:
        """One GPU never waits for its loss, so the warning comes a step or two after it."""
        while self._unread:
            copy, step, epoch = self._unread[0]
            if not (waits or copy.has_arrived()):
                return
            self._unread.popleft()
            (loss,) = copy.wait()
            if not math.isfinite(loss):
                self._report(loss, step, epoch, "rank 0")

    def _report(self, loss: float | None, step: int, epoch: int, where: str) -> None:
        message = f"The loss is {loss} at step {step} (epoch {epoch}) on {where}."
        if self._policy == "error":
            raise NonFiniteLossError(f'{message} Check that batch and the learning rate, or pass on_nonfinite="skip".')
        self._count += 1
        is_power_of_two = self._count & (self._count - 1) == 0
        if self._speaks and (self._count <= _FIRST_WARNINGS or is_power_of_two):
            action = "All ranks skip it." if self._policy == "skip" else 'on_nonfinite="skip" would leave it out.'
            warn(f"{message} That makes {self._count} in this run. {action}")
