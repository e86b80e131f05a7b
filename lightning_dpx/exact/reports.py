"""What a rank has to tell about its step, once the numbers are on the host."""

from typing import Any, NamedTuple

# Flags that any rank can raise and that all ranks then act on.
STOP = 1
TERMINATE = 2
REQUEUE = 4
OUT_OF_MEMORY = 8
LATE_GRADIENTS = 16
KEEPS_ROWS = 32  # A sliced tensor may outlive the step.
NEEDS_SLICES = 64
FLAGS = (STOP, TERMINATE, REQUEUE, OUT_OF_MEMORY, LATE_GRADIENTS, KEEPS_ROWS, NEEDS_SLICES)


class LogKey(NamedTuple):
    """The arguments of a ``self.log`` call, as plain values."""

    training: bool
    hook: str
    name: str
    dataloader_idx: int | None
    prog_bar: bool
    logger: bool
    on_step: bool
    on_epoch: bool
    reduction: str
    add_dataloader_idx: bool
    metric: str | None  # The attribute's name, where a torchmetrics object was logged.


class Log(NamedTuple):
    """One call of ``self.log``."""

    key: LogKey
    value: Any
    batch_size: int | None
    double: bool
    state: dict[str, Any] | None = None  # Of a metric, over this micro-batch alone.
    state_adds_up: bool = False


class MicroBatchReport(NamedTuple):
    rows: int
    loss: float | None
    terms: list[tuple[str, float]]  # The source and denominator of each term of the loss.
    logs: list[Log]

    @property
    def counts(self) -> bool:
        return self.rows > 0 and self.loss is not None

    @property
    def weight(self) -> float:
        return self.terms[0][1]
