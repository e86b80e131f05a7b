"""Weigh a piece's loss and run its backward."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_dpx.data.feed import Piece
from lightning_dpx.errors import ConfigurationError, NonFiniteLossError, warn
from lightning_dpx.sync.denominator import Term, read_terms
from lightning_dpx.sync.gather import backward_without_loss
from lightning_dpx.sync.seat import Seat
from lightning_dpx.sync.shares import Shares
from lightning_dpx.sync.tally import Tally

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run

_NONFINITE_WARNINGS = 5


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is not None and not isinstance(loss, Tensor):
        raise ConfigurationError(
            f"training_step returned a {type(output).__name__}. In automatic optimization it must return the loss, a "
            'dict with the key "loss", or None.'
        )
    return loss


def terms_of(run: "Run", loss: Tensor | None, piece: Piece, output: Any = None) -> list[Term]:
    """What the loss was averaged over: the option, else the step's key, else the graph, else the samples."""
    option = run.options.loss_weight
    if loss is None or not piece.rows:
        return []
    if option == "sum":
        return [Term("sum", 1)]
    if callable(option):
        weight = option(piece.batch)
    elif isinstance(output, Mapping) and "loss_weight" in output:
        weight = output["loss_weight"]
    elif run.batch.is_whole:  # The whole global batch has nothing to be weighed against.
        return [Term("rows", piece.rows)]
    else:
        return read_terms(loss, piece.rows) if loss.numel() == 1 else [Term("unknown", piece.rows)]
    if isinstance(weight, str) or not hasattr(weight, "__float__") or math.prod(getattr(weight, "shape", ())) != 1:
        raise ConfigurationError(f"loss_weight must be one number, the loss's denominator, and got {weight!r}.")
    return [Term("given", weight if isinstance(weight, Tensor) else float(weight))]


class Backward:
    """The backward of one global batch, over all the pieces of this process."""

    def __init__(
        self,
        run: "Run",
        optimizer: Any,
        zero_grad: Callable[[], None] | None = None,
        divisor: int = 1,
        wanted: bool = True,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._run, self._optimizer, self._zero_grad, self._divisor = run, optimizer, zero_grad, divisor
        self._wanted = wanted  # Weight averaging turns the backward off while it updates BatchNorm.
        self._args, self._kwargs = args, kwargs or {}
        self._precision = run.strategy.precision_plugin
        self._begun = self._announced = False
        self._tally: Tally | None = None

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            if self._zero_grad is not None:
                self._zero_grad()
            correction = None if self._tally is None else self._tally.correction
            self._run.crew.gradients.begin(correction, sync=not self._run.accumulating)

    def of_piece(self, seat: Seat, tally: Tally, loss: Tensor | None, *, is_last: bool, sent: bool) -> None:
        run, first_seat = self._run, seat is self._run.crew.seats[0]
        if not self._wanted:
            return
        if first_seat:
            self._tally = tally
            self._begin()
        scale = tally.scale_of_last(is_last=is_last)
        if seat.coupled and not scale and (loss is None or not loss.isfinite().all()):
            loss, scale = backward_without_loss(seat, loss), 1.0
        if loss is None:
            return
        loss = loss / self._divisor if self._divisor != 1 else loss
        if first_seat:
            loss, self._announced = self._precision.pre_backward(loss, seat.module), True
        elif (scaler := getattr(self._precision, "scaler", None)) is not None:
            loss = scaler.scale(loss)
        # A loss without a graph comes from a slice on which no parameter was used.
        if (scale or seat.coupled) and (loss.requires_grad or run.batch.is_whole):
            if first_seat and sent and not run.expects_out_of_memory:
                run.crew.gradients.expect_last_backward()
            weighted = loss if scale == 1 else loss * scale
            self._precision.backward(weighted, seat.module, self._optimizer, *self._args, **self._kwargs)

    def finish(self, tallies: list[Tally]) -> Tensor | None:
        """Complete the gradients. Returns the global batch's loss, or None if the batch counts for nothing."""
        run, shares = self._run, tallies[0].shares()
        if run.expects_out_of_memory:  # Gradients may leave only once every rank is known to have its own.
            run.group.exchange("the end of a backward")
        if self._wanted:
            self._begin()
            run.crew.gradients.finish([tally.correction() for tally in tallies])
        if shares.nonfinite_ranks:
            self._report_nonfinite(shares)
        if tallies[0].skipped:
            return None
        assert shares.loss is not None
        run.last_loss = shares.loss
        loss = torch.full(
            (), shares.loss, dtype=torch.float64 if run.is_double else torch.float32, device=run.crew.home.device
        )
        if not self._wanted:
            return loss
        run.progress.note_backward()
        if not self._announced:  # Hooks and the gradient scaler must see a backward on every rank.
            self._precision.pre_backward(loss / self._divisor, run.module)
        self._precision.post_backward(loss, run.module)
        return loss

    def _report_nonfinite(self, shares: Shares) -> None:
        run = self._run
        ranks = ", ".join(map(str, shares.nonfinite_ranks))
        step, epoch = run.trainer.global_step, run.trainer.current_epoch
        message = f"The loss is {shares.loss} at step {step} (epoch {epoch}) on rank {ranks}."
        if run.options.on_nonfinite == "error":
            raise NonFiniteLossError(f'{message} Check that batch and the learning rate, or pass on_nonfinite="skip".')
        run.nonfinite_losses += 1
        count = run.nonfinite_losses
        if run.group.rank == 0 and (count <= _NONFINITE_WARNINGS or count & (count - 1) == 0):
            action = (
                "All ranks skip it."
                if run.options.on_nonfinite == "skip"
                else 'on_nonfinite="skip" would leave it out.'
            )
            warn(f"{message} That makes {count} in this run. {action}")
