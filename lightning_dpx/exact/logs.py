"""Reduce ``self.log`` values over slices, by name."""

import math
import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_dpx.exact.reports import RankReport
from lightning_dpx.exact.shares import Shares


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
    key: tuple[Any, ...]  # A LogKey, which travels as a plain tuple because that pickles faster.
    value: Any
    batch_size: int | None
    double: bool
    state: Any  # Of a metric, over this micro-batch alone.


class Reduced(NamedTuple):
    key: LogKey
    value: float | None
    batch_size: int
    double: bool
    states: list[Any]


class _Entry(NamedTuple):
    log: Log
    rank: int
    micro_batch: int
    rows: int
    dropped: bool  # Its slice returned no loss, and others did.


def reduce_logs(reports: Sequence[RankReport], losses: Sequence[Shares] = ()) -> list[Reduced]:
    """One value for each name, in the order of first appearance. ``losses`` are the step's weighed losses."""
    any_loss = any(micro_batch.loss is not None for report in reports for micro_batch in report.micro_batches)
    entries: dict[tuple[tuple[Any, ...], int], list[_Entry]] = {}
    for rank, report in enumerate(reports):
        for number, micro_batch in enumerate(report.micro_batches):
            seen: Counter[object] = Counter()  # A name logged twice in a step stays two values.
            for log in map(Log._make, micro_batch.logs):
                seen[log.key] += 1
                entry = _Entry(log, rank, number, micro_batch.rows, any_loss and micro_batch.loss is None)
                entries.setdefault((log.key, seen[log.key]), []).append(entry)
    return [_reduce(LogKey._make(key), own, losses) for (key, _), own in entries.items()]


def _reduce(key: LogKey, entries: list[_Entry], losses: Sequence[Shares]) -> Reduced:
    entries = [entry for entry in entries if not entry.dropped] or entries
    sizes = [entry.rows if entry.log.batch_size is None else entry.log.batch_size for entry in entries]
    values = [entry.log.value for entry in entries]
    if None in values:
        value = None
    elif key.reduction == "sum":
        value = sum(values)
    elif key.reduction != "mean":
        value = math.nan if any(map(math.isnan, values)) else (max if key.reduction == "max" else min)(values)
    elif (loss := next((loss for loss in losses if _is_loss(entries, loss)), None)) and (
        any(shares := [loss.of[entry.rank][entry.micro_batch] for entry in entries])
    ):
        whole = math.fsum(map(math.fsum, loss.of))  # 1, or the number of micro-batches for a summed loss.
        value = _mean(values, shares) * (whole if whole > 1.5 else 1)
    else:
        value = _mean(values, sizes)
    states = [entry.log.state for entry in entries if entry.log.state is not None]
    return Reduced(key, value, sum(sizes), entries[0].log.double, states)


def _mean(values: list[float], weights: Sequence[float]) -> float:
    pairs = [(value, weight) for value, weight in zip(values, weights) if weight] or [(value, 1) for value in values]
    if all(value == pairs[0][0] for value, _ in pairs):
        return pairs[0][0]
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)


def _is_loss(entries: list[_Entry], shares: Shares) -> bool:
    """The logged loss is known by its value, so that ``loss``, ``loss.detach()`` and ``loss.item()`` all count."""
    return all(
        _same(entry.log.value, shares.reports[entry.rank].micro_batches[entry.micro_batch].loss) for entry in entries
    )


def _same(value: float, loss: float | None) -> bool:
    if loss is None:
        return False
    if value == loss or (math.isnan(value) and math.isnan(loss)):
        return True
    return abs(loss) < 3e38 and value == struct.unpack("f", struct.pack("f", loss))[0]
