"""Reduce ``self.log`` values over slices, by name."""

import math
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx.comm.tally import Entry, Tally
from lightning_dpx.exact.reports import Log, LogKey, MicroBatchReport
from lightning_dpx.exact.shares import Shares

_NONE = -math.inf  # Among maxima.
_MOST_LOGS = 2**24  # Of one rank in one step, for their order.


class Reduced(NamedTuple):
    key: LogKey
    value: Tensor | float | None
    batch_size: int
    double: bool
    states: list[dict[str, Any]]  # Of a metric over the global batch, in parts. Empty if `value` is of all of it.


class _Call(NamedTuple):
    """The calls that are reduced together."""

    key: LogKey
    repeat: int  # A name logged twice in a step stays two values.
    has_loss: bool  # What a slice logs that returns no loss counts only if no other slice logs it.


def as_logged(logs: Sequence[Log], rows: int) -> list[Reduced]:
    """The logs of a whole batch need no reduction, and so stay on their device."""
    return [Reduced(key, value, rows if size is None else size, double, []) for key, value, size, double, *_ in logs]


def tally_logs(
    tally: Tally, micro_batches: Sequence[MicroBatchReport], rank: int, losses: Sequence[Sequence[MicroBatchReport]]
) -> None:
    """``losses`` has this rank's micro-batches for each loss of the step."""
    order = rank * _MOST_LOGS
    for place, micro_batch in enumerate(micro_batches):
        has_loss = micro_batch.loss is not None
        repeats: dict[LogKey, int] = {}
        own_losses = [(number, own[place]) for number, own in enumerate(losses) if own[place].counts]
        loss_values = {value for _, own in own_losses for value in _loss_as_logged(own.loss)}
        for key, value, size, double, state, adds_up in micro_batch.logs:
            order += 1
            repeat = repeats[key] = repeats.get(key, 0) + 1
            call = _Call(key, repeat, has_loss)
            size = micro_batch.rows if size is None else size
            number = 0.0 if value is None else value
            is_nan = number != number
            has_say = not is_nan and (size or key.reduction != "mean")
            sums = size, size * number if size else 0, number, is_nan, value is None
            tally.add(call, sums, (number, -number, -order, double) if has_say else (_NONE, _NONE, -order, double))
            if state is not None:
                _tally_state(tally, call, state, adds_up=adds_up)
            if is_nan or value in loss_values:
                _tally_as_loss(tally, call, value, own_losses)


def _loss_as_logged(loss: float | None) -> tuple[float, float]:
    """The logged loss is known by its value, so that ``loss``, ``loss.detach()`` and ``loss.item()`` all count."""
    assert loss is not None
    return loss, struct.unpack("f", struct.pack("f", loss))[0] if abs(loss) < 3e38 else loss


def _tally_as_loss(tally: Tally, call: _Call, value: float, losses: Sequence[tuple[int, MicroBatchReport]]) -> None:
    for number, own in losses:
        values = _loss_as_logged(own.loss)
        if value in values or (math.isnan(value) and math.isnan(values[0])):
            tally.add(("as loss", call, number), sums=(own.weight, own.weight * value if own.weight else 0))


def _tally_state(tally: Tally, call: _Call, state: dict[str, Any], *, adds_up: bool) -> None:
    if not adds_up:
        tally.remarks.append(("state", call, state))
        return
    layout = tuple((name, tuple(tensor.shape), tensor.dtype) for name, tensor in state.items())
    tally.add(("state", call, layout), [number for tensor in state.values() for number in tensor.flatten().tolist()])


def reduce_logs(tally: Tally, losses: Sequence[Shares] = (), *, of_whole_batch: bool = False) -> list[Reduced]:
    """One value for each name, in the order of first appearance. ``losses`` are as for ``tally_logs``.

    ``of_whole_batch``: every rank has logged the value of the global batch, so the ranks count as one.
    """
    calls = [(call, entry) for call, entry in tally.entries.items() if type(call) is _Call]
    if of_whole_batch:
        calls = [(call, Entry(1, [each / own.count for each in own.sums], own.maxima)) for call, own in calls]
        losses = ()
    calls.sort(key=lambda pair: pair[1].maxima[2], reverse=True)
    states = _states(tally) if any(call.key.metric for call, _ in calls) else {}
    as_losses = _as_losses(tally, losses)
    reduced = []
    for call, entry in calls:
        if not call.has_loss and call._replace(has_loss=True) in tally.entries:
            continue
        size: Any = entry.sums[0]  # Users pass floats too.
        parts = states.get(call, []) if states and entry.count > 1 else []
        value = as_losses[call] if as_losses and call in as_losses else _value(call.key.reduction, entry)
        reduced.append(Reduced(call.key, value, int(size) if size % 1 == 0 else size, bool(entry.maxima[3]), parts))
    return reduced


def _constant(entry: Entry) -> float | None:
    """The value that all have logged, if they have. Averaging it would only add rounding."""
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
    if (constant := _constant(entry)) is not None:
        return constant
    return by_size / size if size else summed / entry.count


def _as_losses(tally: Tally, losses: Sequence[Shares]) -> dict[_Call, float]:
    """A mean that was a loss wherever it was logged goes by that loss's weights."""
    values = {}
    for key, as_loss in tally.entries.items():
        if type(key) is not tuple or key[0] != "as loss" or not losses:
            continue
        _, call, number = key
        entry = tally.entries[call]
        loss = losses[number]
        weight, by_weight = as_loss.sums
        if call.key.reduction == "mean" and as_loss.count == entry.count and loss.unit is not None and weight:
            constant = _constant(entry)
            mean = by_weight / weight if constant is None else constant
            values[call] = mean * loss.micro_batches if loss.unit == "sum" else mean
    return values


def _states(tally: Tally) -> dict[_Call, list[dict[str, Any]]]:
    states = defaultdict(list)
    for key, entry in tally.entries.items():
        match key:
            case ("state", _Call() as call, tuple() as layout):
                sizes = [math.prod(shape) for _, shape, _ in layout]
                parts = torch.tensor(entry.sums, dtype=torch.float64, device="cpu").split(sizes)
                states[call].append(
                    {name: part.view(shape).to(dtype) for (name, shape, dtype), part in zip(layout, parts)}
                )
    for remark in tally.remarks:
        match remark:
            case ("state", _Call() as call, dict() as state):
                states[call].append(state)
    return states
