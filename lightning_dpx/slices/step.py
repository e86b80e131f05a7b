"""A step on slices: the user's code runs on each rank's own rows, as plain tensors and maybe in micro-batches."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from typing_extensions import override

from lightning_dpx.comm.rank import Rank
from lightning_dpx.data.combining import combine
from lightning_dpx.data.merging import UnmergeableError, merge
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, UserBatch
from lightning_dpx.errors import ConfigurationError, DPXError, is_out_of_memory, warn
from lightning_dpx.seeding import derive_seed, seed_device, seed_host
from lightning_dpx.slices.busy import without_idle
from lightning_dpx.slices.check import check_slicing
from lightning_dpx.slices.draws import warning_of_draws
from lightning_dpx.slices.losses import run_backward, terms_of
from lightning_dpx.slices.report import SliceReport
from lightning_dpx.slices.shares import Weigher
from lightning_dpx.step.backward import Backward
from lightning_dpx.step.base import Batch, Pass, Step, StepCall, StepContext
from lightning_dpx.step.losses import loss_of
from lightning_dpx.sync.logs import Log
from lightning_dpx.sync.metrics import Snapshot
from lightning_dpx.sync.module_state import BufferSnapshot
from lightning_dpx.sync.report import MicroBatchReport, StepFlags

T = TypeVar("T")


class _Undo:
    """Takes back the buffer changes, metric updates and list items of the attempts that follow it."""

    def __init__(self, context: StepContext) -> None:
        module = context.parallelism.module
        self._buffers = BufferSnapshot(module)
        self._metrics = Snapshot(context.metrics)
        self._lists = [(value, len(value)) for value in vars(module).values() if type(value) is list]

    def __call__(self) -> None:
        self._metrics.restore()
        for items, length in self._lists:
            del items[length:]
        self._buffers.restore()


class SliceStep(Step[SliceReport]):
    """Runs each rank's micro-batches, and weighs their losses so that they add up to the global batch's.

    Lightning handles one batch a step. Where a process has several micro-batches, that is the first of them or, if
    the user has batch hooks, all of them joined.

    A rank without rows runs a stand-in in training, to meet the others in every collective. In evaluation it runs
    none of the user's code, unless that calls collectives of its own. In prediction it never does.

    With ``micro_batch_size="auto"``, a step that ran out of memory is taken back and runs again in smaller parts.
    """

    def __init__(self, context: StepContext, batch: Batch, reason: str, weigher: Weigher, have_run: set[str]) -> None:
        """``reason`` is why the run takes slices. ``have_run`` collects the kinds of step that have run on them."""
        parallelism = context.parallelism
        loaded, by_loader = combine(batch.map(_as_slices), parallelism.layout.devices, parallelism.notes)
        if loaded.recut and loaded.micro_batch_size != parallelism.layout.micro_batch_size:  # It has been halved.
            loaded.micro_batches = loaded.recut()
        super().__init__(context, batch, loaded, by_loader)
        self.outputs: list[object] = []  # Of this process's micro-batches that have rows.
        self._reason = reason
        self._weigher = weigher
        self._have_run = have_run
        self._halves = parallelism.options.micro_batch_size == "auto"
        self._undo: _Undo | None = None
        self._on_device: list[list[MicroBatch]] | None = None  # For each rank.
        self._latest: MicroBatch | None = None  # To start its forward.
        self._marks: list[tuple[int, int]] | None = None
        if not self._is_unsliced and any(each.batch is None for own in loaded.micro_batches for each in own):
            raise ConfigurationError(
                "The loader gave None for a slice, and Lightning would skip the step on this device alone. Return a "
                "batch that says it is empty, and return None from training_step for it."
            )

        self._first = loaded.micro_batches[0][0]
        if batch.hooks.exist and len(real := self.real_micro_batches()) > 1:
            self.for_hooks = self._join([micro_batch.batch for micro_batch in real], "batch")
        may_skip = batch.hook != "training_step" and len(by_loader) == 1 and bool(self._idle())
        self._skips_stand_ins = batch.hook == "predict_step" or (may_skip and not context.needs_all_ranks(batch.hook))
        may_stand_in = not self.rows or (self._halves and parallelism.group.size > 1)
        self._metrics_before = Snapshot(context.metrics) if may_stand_in else None

    @property
    def _is_unsliced(self) -> bool:
        """Whether the global batch runs in one forward, in the run's only process."""
        micro_batches = self.loaded.micro_batches
        return self._parallelism.group.size == 1 and len(micro_batches) == len(micro_batches[0]) == 1

    def real_micro_batches(self) -> list[MicroBatch]:
        """This process's micro-batches that are no stand-ins."""
        return [micro_batch for own in self.loaded.micro_batches for micro_batch in own if micro_batch.rows]

    def _join(self, parts: Sequence[UserBatch], what: str) -> UserBatch:
        try:
            return merge(parts, [micro_batch.rows for micro_batch in self.real_micro_batches()])
        except UnmergeableError as error:
            self._parallelism.notes.warn(
                f"joining {what}",
                f"Hooks such as on_train_batch_end get only the first slice's {what}, because {error}. The step "
                "itself sees every slice.",
            )
            return parts[0]

    # Devices without rows

    def _idle(self) -> Sequence[int]:
        idle = self.loaded.idle_ranks
        return self._parallelism.layout.idle_devices(self.loaded.size) if idle is None else idle

    @property
    @override
    def skips_hooks_somewhere(self) -> bool:
        return self._skips_stand_ins and self._parallelism.group.size > 1 and bool(self._idle())

    @override
    def call_hook(self, hook: Callable[[], T]) -> T | None:
        return without_idle(self._parallelism.home, self._idle(), hook) if self.skips_hooks_somewhere else hook()

    @override
    def transfer(self, hook: Callable[[UserBatch], UserBatch], batch: UserBatch) -> UserBatch:
        return batch if (moved := self.call_hook(lambda: [hook(batch)])) is None else moved[0]

    @override
    def release(self) -> None:
        """End the batch, and take back what a stand-in has added to metrics, in the step or in its hooks."""
        if self._metrics_before is not None and not self.rows:
            self._metrics_before.restore()
        super().release()

    # The user's step

    @override
    def before_hooks(self, batch: UserBatch) -> None:
        if self.batch.hook == "training_step" and self.for_hooks is not self._first.batch:
            self._marks = _marks(batch)

    @override
    def prepare(self, call: StepCall) -> None:
        parallelism = self._parallelism
        if self.batch.hook == "training_step":
            parallelism.check_training()
        if self._halves and call is not self.call:
            self._undo = _Undo(self._context)
        super().prepare(call)
        if self._marks is not None and self._marks != _marks(call.args[0]):
            raise ConfigurationError(
                "A batch-start hook changes the batch in place, and the step runs on separate slices that would not "
                "get the change. Move it to on_after_batch_transfer, or use dpx_ddp without micro_batch_size."
            )
        parallelism.before_step()
        if self._on_device is None:
            by_rank = zip(self.loaded.micro_batches, parallelism.ranks)
            self._on_device = [[self._to_device(each, rank) for each in own] for own, rank in by_rank]
        if len(parallelism.ranks) > 1:  # Threads share the host's generators, so these get one seed for the batch.
            seed_host(derive_seed(self.batch.seed, 0))
        for index, rank in enumerate(parallelism.ranks if parallelism.share_a_generator else ()):
            seed_device(derive_seed(self.batch.seed, "shared", index), rank.device)

    def _to_device(self, micro_batch: MicroBatch, rank: Rank) -> MicroBatch:
        if micro_batch is self._first and self.for_hooks is micro_batch.batch:  # Lightning has brought it there.
            return micro_batch._replace(batch=self.call.args[0])
        if self._skips_stand_ins and not micro_batch.rows:
            return micro_batch
        self._seed_transfer(micro_batch, rank)
        moved = self._context.framework.transfer(rank.module, micro_batch.batch, rank.device, self.batch.dataloader_idx)
        return micro_batch._replace(batch=moved)

    @override
    def forward(self, rank: Rank) -> Pass[SliceReport]:
        """Run the rank's micro-batches. Each but the last has its backward here too, which frees its activations."""
        assert self._on_device is not None
        micro_batches = self._on_device[self._parallelism.ranks.index(rank)]
        forward = Pass(self._new_report(rank, self.call.manual_reports), None, [])
        backward = self.call.backward
        try:
            for micro_batch in micro_batches:
                output = self._run_micro_batch(forward, micro_batch)
                is_last = micro_batch is micro_batches[-1]
                # A rank that may yet run out of memory cannot report before its last backward.
                if backward is not None and backward.request.wanted and (self._halves or not is_last):
                    run_backward(backward, forward.report, forward.loss, is_last=is_last, is_reported=False)
                if len(micro_batches) > 1:
                    output = apply_to_collection(output, Tensor, Tensor.detach)
                forward.outputs.append(output)
        except (RuntimeError, MemoryError) as error:
            if not (self._halves and is_out_of_memory(error)):
                raise
            forward = Pass(self._new_report(rank), None, [])
            forward.report.rows_out_of_memory = max(1, *(each.rows for each in micro_batches))
        return forward

    def _run_micro_batch(self, forward: Pass[SliceReport], micro_batch: MicroBatch) -> object:
        rank = forward.report.rank
        forward.loss = None
        self._latest = micro_batch
        logs = self._enter_step(rank, micro_batch)
        call = partial(self._call_step, rank, micro_batch.batch)
        watches_draws = self.batch.hook not in self._have_run and rank is self._parallelism.ranks[0]
        with warning_of_draws(self._parallelism, self.batch.hook, rank.device) if watches_draws else nullcontext():
            if not self._skips_stand_ins:
                output = call()
            elif self._idle() and not rank.micro_batched:
                output = without_idle(rank, self._idle(), call)
            else:  # Micro-batches exchange nothing within the step, so nobody has to wait for them.
                output = call() if micro_batch.rows else None
        forward.loss = None if self.call.backward is None else loss_of(output)
        self._add(forward.report, forward.loss, output, logs if micro_batch.rows else [], micro_batch)
        return output

    @override
    def manual_pass(self, loss: Tensor) -> Pass[SliceReport]:
        assert self._latest is not None
        report = self._new_report(self._parallelism.home)
        self._add(report, loss, None, [], self._latest)
        return Pass(report, loss, [])

    def _new_report(self, rank: Rank, manual: Sequence[object] = ()) -> SliceReport:
        weigh = partial(self._weigher, step=self._context.framework.step)
        settings = self._report_settings(is_unsliced=self._is_unsliced and not self._halves)
        return SliceReport(rank, self.loaded.size, weigh, manual, **settings)

    def _add(self, report: SliceReport, loss: Tensor | None, output: object, logs: list[Log], of: MicroBatch) -> None:
        terms = terms_of(loss, output, of, self._parallelism.options, is_unsliced=self._is_unsliced)
        report.add(MicroBatchReport(of.rows, loss if loss is None or loss.numel() == 1 else loss.sum(), terms, logs))

    @override
    def _flags(self, forward: Pass[SliceReport], raised: int) -> StepFlags:
        rows = forward.report.rows_out_of_memory
        return StepFlags(raised, self.loaded.checksum, self._parallelism.changed_buffers(), rows)

    @override
    def backward(self, forward: Pass[SliceReport], backward: Backward) -> None:
        if not self._halves:
            run_backward(backward, forward.report, forward.loss, is_last=True, is_reported=True)

    @override
    def close(self, passes: Sequence[Pass[SliceReport]], flags: StepFlags) -> bool:
        if flags.rows_out_of_memory:
            self._halve(flags.rows_out_of_memory)
            return False
        self._parallelism.after_step(flags.changed_buffers)
        real = [each for each in passes if not each.report.rank.forward.standing_in] or passes[:1]
        self.outputs = [output for each in real for output in each.outputs]
        self.output = self._joined_outputs() if self.batch.hooks.exist and len(self.outputs) > 1 else self.outputs[0]
        if self.batch.hook not in self._have_run:
            self._have_run.add(self.batch.hook)
            if self.call.backward is not None:
                check_slicing(self._context, self.loaded, self.call.args, self._reason)
        return True

    def _joined_outputs(self) -> object:
        if self.call.backward is None:
            return self._join(self.outputs, "outputs")
        mappings = (output if isinstance(output, Mapping) else {} for output in self.outputs)
        extras = [{key: each[key] for key in each if key not in ("loss", "loss_weight")} for each in mappings]
        return self._join(extras, "outputs")

    def _halve(self, rows: int) -> None:
        """Undo a call that ran out of memory, and halve the micro-batches. ``rows`` are the most that did not fit."""
        assert self._undo is not None and self.loaded.recut is not None
        self._undo()
        if self.call.backward is not None:
            self.call.backward.discard()
        if rows <= 1:
            raise DPXError(
                f"Out of memory at step {self._context.framework.step} with micro-batches of 1 sample. Use a smaller "
                "model or input, activation checkpointing, or shard_optimizer=True."
            )
        half = self._parallelism.layout.micro_batch_size = (rows + 1) // 2
        if self._parallelism.group.rank == 0:
            warn(f"Out of memory with {rows} samples at once. All ranks go on in micro-batches of {half}.")
        gc.collect()
        torch.cuda.empty_cache()
        self.loaded.micro_batches = self.loaded.recut()
        self._on_device = None


def _as_slices(loaded: GlobalBatch) -> GlobalBatch:
    """One loader's batch, which may have been loaded ahead while the global view still held."""
    if loaded.form == "sliced":
        return loaded
    assert loaded.recut is not None
    return replace(loaded, micro_batches=loaded.recut(), form="sliced")


def _marks(batch: UserBatch) -> list[tuple[int, int]]:
    """A value that changes with any write to the batch's tensors."""
    marks: list[tuple[int, int]] = []
    apply_to_collection(batch, Tensor, lambda tensor: marks.append((id(tensor), tensor._version)), allow_frozen=True)
    return marks
