"""Run some batches ahead of the loop, side by side on all devices, and leave the model as it was."""

import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lightning_dpx.dealing import parcel
from lightning_dpx.dealing.alone import Host, LoneDevice, Record
from lightning_dpx.dealing.guards import Guard, ListGuard, Write, needs_order, running_ahead, swapped
from lightning_dpx.dealing.metrics import WaitingMetrics
from lightning_dpx.dealing.statistics import RunningStatistics
from lightning_dpx.dealing.turns import Turn, deal
from lightning_dpx.dealing.watch import Watch
from lightning_dpx.devices import HostCopy
from lightning_dpx.errors import ConfigurationError, line_of
from lightning_dpx.patching import attributes_set
from lightning_dpx.step.base import StepContext
from lightning_dpx.step.engine import different_batches_error
from lightning_dpx.view_choice import Reason

_TAG = "sharing dealt batches"


class Failure(NamedTuple):
    """Why a batch has to run in order."""

    index: int  # type: ignore[assignment]
    reason: Reason
    grown_lists: Sequence[str] = ()  # If that is all it has done, guards for these will let it run ahead.


@dataclass
class Run:
    """What has come of running some batches ahead. All but the gradients is alike on all ranks."""

    records: list[Record] = field(default_factory=list)
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)  # The sums over this process's batches.
    failure: Failure | None = None
    signals: int = 0
    seconds: float = 0.0  # Of the slowest process.
    size: int = 0  # Of the records, in bytes.


class _Report(NamedTuple):
    """What one process tells the others."""

    failure: Failure | None
    lost: list[str]  # Tensors that its batches have changed for good.
    fingerprint: object  # Of the batches and of how they are dealt.
    signals: int
    seconds: float
    numbers: list[Any]  # The records' losses and logged values.
    outline: bytes
    tensors: Any


def changed_state(who: str, path: str) -> Reason:
    return Reason(f"{who} changes {path}, which a later batch may read")


def lost_state_error(paths: Sequence[str]) -> ConfigurationError:
    return ConfigurationError(
        f"A step or a hook has begun to change {paths[0]} in place, within a window whose batches were dealt to the "
        "devices. Later batches have missed that, and the tensor is too large to have been saved. Pass "
        "deal_batches=False, with which the latest checkpoint resumes."
    )


class Runner:
    """Runs this process's share of some batches, and learns the results of all in one exchange."""

    def __init__(self, context: StepContext, host: Host, watch: Watch, metrics: WaitingMetrics) -> None:
        self._context = context
        self._parallelism = parallelism = context.parallelism
        self._watch = watch
        self._metrics = metrics
        devices = parallelism.devices or [parallelism.device]
        lone_devices = (LoneDevice(context, host, device) for device in devices)
        self._devices = dict(zip(parallelism.layout.own, lone_devices))

    def run(self, turns: Sequence[Turn], statistics: RunningStatistics) -> Run:
        """Call it on all ranks, with the watch begun."""
        began = time.monotonic()
        owners = deal(turns, self._parallelism.layout.devices)
        run = Run()
        records: dict[int, Record] = {}
        flags: list[tuple[int, Tensor]] = []  # By batch, whether some tensor has had other values after it.
        self._metrics.forget_copies()
        index = 0
        numbers: list[Any] = []
        outline, tensors = b"", list[Tensor]()
        with running_ahead() as reasons:
            try:
                with self._apart(run.gradients, trains=turns[0].request is not None):
                    for index in (index for index, owner in enumerate(owners) if owner in self._devices):
                        device = self._devices[owners[index]]
                        with self._guarded(device, statistics) as writes:
                            records[index] = device.run(turns[index], writes)
                        for watched in (self._watch.tensors, device.watched_copies):
                            flags += [(index, flag) for flag in watched.value_flags()]
                        run.failure = Failure(index, reasons[0]) if reasons else self._change_by(index, device)
                        if run.failure is not None:
                            break
                numbers = [value for record in records.values() for value in _numbers_of(record)]
                outline, tensors = parcel.split({index: _without_numbers(each) for index, each in records.items()})
            except Exception as error:  # If it is the user's own, it comes again in order, and on all ranks.
                text = f"a dealt batch fails with {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
                run.failure = Failure(index, reasons[0] if reasons else Reason(text.rstrip("."), line=line_of(error)))
        fingerprint = [turn.loaded.checksum for turn in turns], owners
        reports = self._exchange(run.failure, flags, numbers, outline, tensors, fingerprint, began)
        return self._read(run, reports)

    @contextmanager
    def _apart(self, gradients: dict[Tensor, Tensor], *, trains: bool) -> Iterator[None]:
        """No exchange may start in here, and the gradients that arrive go to ``gradients``."""
        watch = self._watch
        leaves = [each for each in self._parallelism.module.parameters() if each.requires_grad] if trains else []
        earlier = [each.grad for each in leaves]
        refusal = partial(needs_order, "talks to the other ranks")
        with ExitStack() as stack:
            stack.callback(_set_gradients, leaves, earlier)
            _set_gradients(leaves, [None] * len(leaves))
            copies = [
                stack.enter_context(device.with_model(watch.state, watch.tensors.tensors))
                for device in self._devices.values()
            ]
            with (
                self._parallelism.dealing(),
                attributes_set(self._parallelism.group, {"before_next_exchange": refusal}),
            ):
                yield
            for leaf in leaves:
                found = [each.grad for each in (leaf, *(own[leaf] for own in copies if leaf in own))]
                if parts := [each.to(leaf.device) for each in found if each is not None]:
                    gradients[leaf] = sum(parts[1:], parts[0])

    @contextmanager
    def _guarded(self, device: LoneDevice, statistics: RunningStatistics) -> Iterator[list[Write]]:
        """Put guards in the place of all that batches may add to, or must not use. Yields what a batch has added."""
        watch = self._watch
        writes: list[Write] = []
        held = watch.state.held
        guards = {
            id(value): (ListGuard if path in watch.held_lists else Guard)(value, path, writes)
            for path, value in held.items()
        }
        lengths = {path: len(value) for path, value in held.items() if type(value) is list}
        with ExitStack() as stack:
            stack.enter_context(swapped((place, guards[id(place.get())]) for place in watch.held_places))
            stack.enter_context(statistics.noting(writes))
            stack.enter_context(self._metrics.noting(writes, device.device))
            stack.callback(_undo_unguarded_writes, held, lengths)
            yield writes

    def _change_by(self, index: int, device: LoneDevice) -> Failure | None:
        changed, grown = self._watch.changes()
        changed += ["a tensor"] * bool(device.watched_copies.changed())
        if not (changed or grown):
            return None
        return Failure(index, changed_state("the step", [*changed, *grown][0]), () if changed else grown)

    def _exchange(
        self,
        failure: Failure | None,
        flags: list[tuple[int, Tensor]],
        numbers: list[Any],
        outline: bytes,
        tensors: list[Tensor],
        fingerprint: object,
        began: float,
    ) -> list[_Report]:
        """Tell the other processes. Only here does the host wait for its GPUs."""
        group = self._parallelism.group
        copy = HostCopy([*(flag for _, flag in flags), *numbers], [tensors] if group.size > 1 else [])
        if copy.event is not None:
            group.wait_for_gpu(_TAG, copy.event)
        values, on_host = copy.values()
        changed_by = next((index for (index, _), has_changed in zip(flags, values) if has_changed), None)
        if changed_by is not None and (failure is None or failure.index >= changed_by):
            failure = Failure(changed_by, changed_state("the step", [*self._watch.changed_values(), "a tensor"][0]))
        lost = [] if failure is None else self._watch.overwritten()
        if failure is not None:
            self._watch.restore()
        seconds = time.monotonic() - began
        sent = parcel.as_bytes(on_host[0]) if on_host else tensors
        signals = self._context.signals()
        own = _Report(failure, lost, fingerprint, signals, seconds, values[len(flags) :], outline, sent)
        return group.exchange(_TAG, own)

    def _read(self, run: Run, reports: list[_Report]) -> Run:
        if lost := [path for report in reports for path in report.lost]:
            raise lost_state_error(lost)
        if any(report.fingerprint != reports[0].fingerprint for report in reports):
            raise different_batches_error(self._context.framework.step)
        if failures := [report.failure for report in reports if report.failure is not None]:
            return Run(failure=min(failures, key=lambda failure: failure.index))
        records: dict[int, Record] = {}
        for report in reports:
            tensors = pickle.loads(report.tensors) if type(report.tensors) is bytes else report.tensors
            numbers = iter(report.numbers)
            for index, record in parcel.joined(report.outline, tensors, self._parallelism.device).items():
                records[index] = _with_numbers(record, numbers)
            run.signals |= report.signals
            run.seconds = max(run.seconds, report.seconds)
            run.size += len(report.outline) + sum(each.numel() * each.element_size() for each in tensors)
        run.records = [records[index] for index in sorted(records)]
        return run


def _set_gradients(leaves: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    for leaf, gradient in zip(leaves, gradients):
        leaf.grad = gradient


def _undo_unguarded_writes(held: dict[str, Any], lengths: dict[str, int]) -> None:
    """A method that was bound earlier passes a list's guard by."""
    grown = [path for path, length in lengths.items() if len(held[path]) != length]
    for path in grown:
        del held[path][lengths[path] :]
    if grown:
        needs_order(f"changes {grown[0]}")


def _numbers_of(record: Record) -> list[Any]:
    return [record.loss, *(log.value for log in record.logs)]


def _without_numbers(record: Record) -> Record:
    return record._replace(loss=None, logs=[log._replace(value=None) for log in record.logs])


def _with_numbers(record: Record, numbers: Iterator[Any]) -> Record:
    return record._replace(loss=next(numbers), logs=[log._replace(value=next(numbers)) for log in record.logs])
