"""Reduce ``self.log`` values over slices, by name."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_dpx.comm.packed_sums import Entry, PackedSums

_NONE = -math.inf  # Among maxima.
_MOST_LOGS = 2**24  # Of one rank in one step, for their order.


class LogKey(NamedTuple):
    """The arguments of a ``self.log`` call, as plain values. Checkpoints store the fields in this order."""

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


class Reduced(NamedTuple):
    """A logged value of the global batch."""

    key: LogKey
    value: Tensor | float | None
    batch_size: int
    double: bool
    states: list[dict[str, Any]]  # Of a metric over the global batch, in parts. Empty if `value` is of all of it.


class LogCall(NamedTuple):
    """Identifies the calls of ``self.log``, on all ranks and micro-batches, that are reduced together."""

    key: LogKey
    repeat: int  # A name logged twice in a step stays two values.
    has_loss: bool  # What a slice logs that returns no loss counts only if no other slice logs it.


def as_logged(logs: Sequence[Log], rows: int) -> list[Reduced]:
    """The logs of an unsliced batch, which need no reduction and so stay on their device."""
    return [Reduced(key, value, rows if size is None else size, double, []) for key, value, size, double, _ in logs]


def pack_logs(
    packed: PackedSums, logs: Sequence[Log], rows: int, place: tuple[int, int], *, has_loss: bool
) -> list[LogCall]:
    """Add one micro-batch's logs, and return the call that each counts towards.

    ``place`` is the rank, and the number of logs in its earlier micro-batches.
    """
    rank, earlier = place
    calls = []
    repeats: dict[LogKey, int] = {}
    for order, (key, value, size, double, state) in enumerate(logs, rank * _MOST_LOGS + earlier):
        repeat = repeats[key] = repeats.get(key, 0) + 1
        call = LogCall(key, repeat, has_loss)
        calls.append(call)
        size = rows if size is None else size
        number = 0.0 if value is None else value
        is_nan = number != number
        has_say = not is_nan and (size or key.reduction != "mean")
        sums = size, size * number if size else 0, number, is_nan, value is None
        packed.add(call, sums, (number, -number, -order, double) if has_say else (_NONE, _NONE, -order, double))
        if state is not None:
            packed.extras.append((call, state))
    return calls


def reduce_logs(packed: PackedSums, known: Mapping[LogCall, float], *, replicated: bool) -> list[Reduced]:
    """One value for each name, in the order of first appearance. ``known`` has those that need no reduction.

    ``replicated``: every rank has logged the value of the global batch, so the ranks count as one.
    """
    calls = [(call, entry) for call, entry in packed.entries.items() if type(call) is LogCall]
    if replicated:
        calls = [(call, Entry(1, [each / own.count for each in own.sums], own.maxima)) for call, own in calls]
    calls.sort(key=lambda pair: pair[1].maxima[2], reverse=True)
    reduced = []
    for call, entry in calls:
        if not call.has_loss and call._replace(has_loss=True) in packed.entries:
            continue
        size: Any = entry.sums[0]  # Users pass floats too.
        parts = [state for key, state in packed.extras if key == call] if call.key.metric and entry.count > 1 else []
        value = known[call] if known and call in known else _value(call.key.reduction, entry)
        reduced.append(Reduced(call.key, value, int(size) if size % 1 == 0 else size, bool(entry.maxima[3]), parts))
    return reduced


def common_value(entry: Entry) -> float | None:
    """The value that all calls have logged, if it is the same. Averaging it would only add rounding."""
    highest, negated_lowest, _, _ = entry.maxima
    return highest if highest == -negated_lowest and not entry.sums[3] else None


def _value(reduction: str, entry: Entry) -> float | None:
    size, by_size, summed, nans, missing = entry.sums
    if missing:
        return None
    if reduction == "sum":
        return summed
    if reduction != "mean":
        highest, negated_lowest, _, _ = entry.maxima
        return math.nan if nans else highest if reduction == "max" else -negated_lowest
    if (constant := common_value(entry)) is not None:
        return constant
    return by_size / size if size else summed / entry.count
