"""Run the user's step over the pieces of a global batch, and agree on the outcome in one exchange."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_dpx.data.feed import Piece
from lightning_dpx.errors import ConfigurationError, DPXError, warn
from lightning_dpx.seeding import derive_seed, random_state, seed_all, seed_device, seed_host
from lightning_dpx.strategies.backward import Backward, loss_of, terms_of
from lightning_dpx.strategies.planning import note_random_draws
from lightning_dpx.strategies.seams.host import call_step
from lightning_dpx.sync.busy import among_the_busy, wait_for_the_busy
from lightning_dpx.sync.logs import reduce_logs
from lightning_dpx.sync.module_state import BufferSnapshot
from lightning_dpx.sync.reports import OUT_OF_MEMORY, Report
from lightning_dpx.sync.seat import Seat
from lightning_dpx.sync.shares import Weigher
from lightning_dpx.sync.tally import Tally

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


class Stepper:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._weigher = Weigher(run.notes)
        self._halves = run.options.micro_batch_size == "auto"
        self._losses: list[Tally] = []  # Of this step's manual backwards.
        self._piece: Piece | None = None
        self._looked_for_draws: set[str] = set()
        self.outputs: list[Any] = []  # Of the last step's real pieces.

    def _tally(self, seat: Seat) -> Tally:
        run = self._run
        weigh = partial(self._weigher, step=run.trainer.global_step)
        return Tally(seat, run.batch.load.size, weigh, skips_nonfinite=run.options.on_nonfinite == "skip")

    def step(self, hook: str, args: tuple[Any, ...], backward: Backward | None = None) -> Any:
        """Call ``hook`` on every piece. In automatic optimization, ``backward`` runs after each."""
        run, crew = self._run, self._run.crew
        skips = hook == "training_step" and run.options.on_nonfinite == "skip"
        buffers = BufferSnapshot(run.module) if skips or self._halves else None
        while True:
            undo = self._prepare_undo() if self._halves else None
            tallies, outputs = self._attempt(hook, args, backward)
            reports = tallies[0].shares().reports
            flags = reduce(or_, (report.flags for report in reports))
            if not flags & OUT_OF_MEMORY:
                break
            assert undo is not None and buffers is not None
            undo()
            buffers.restore()
            self._halve(reports)

        require_same_batches([report.checksum for report in reports], run.trainer.global_step)
        run.obey(flags)
        crew.after_step(reports)
        losses = [*self._losses, tallies[0]]
        run.logs.apply(reduce_logs(reports, [tally.shares() for tally in losses]))
        # Draws between steps, in hooks or in the optimizer, must be the same on all ranks.
        seed_all(derive_seed(run.batch.seed, "after"), crew.home.device)
        loss = backward.finish(tallies) if backward is not None else None
        if buffers is not None and skips and any(tally.shares().nonfinite_ranks for tally in losses):
            buffers.restore()
        self._losses = []
        self.outputs = outputs
        return self._output(outputs, loss, automatic=backward is not None)

    def _attempt(self, hook: str, args: tuple[Any, ...], backward: Backward | None) -> tuple[list[Tally], list[Any]]:
        run, crew = self._run, self._run.crew
        crew.before_step()
        pieces = run.batch.on_device(args[0])
        if len(pieces) > 1:  # Threads share the host's generators, so these get one seed for the whole batch.
            seed_host(derive_seed(run.batch.seed, 0))
        watch = hook not in self._looked_for_draws
        self._looked_for_draws.add(hook)
        # Precision plugins set the default dtype, which threads share: keep it set until the last has finished.
        with run.strategy.precision_plugin.tensor_init_context() if len(pieces) > 1 else nullcontext():
            results = crew.run(
                lambda index: self._work(crew.seats[index], pieces[index], hook, args[1:], backward, watch)
            )
        real = [own for (_, own), seat in zip(results, crew.seats) if not seat.standing_in] or [results[0][1]]
        return [tally for tally, _ in results], [output for own in real for output in own]

    def _work(
        self, seat: Seat, pieces: list[Piece], hook: str, args: tuple[Any, ...], backward: Backward | None, watch: bool
    ) -> tuple[Tally, list[Any]]:
        run, tally, outputs = self._run, self._tally(seat), []
        first_seat = seat is run.crew.seats[0]

        def send(flags: int = 0) -> None:
            flags |= run.flags() if first_seat else 0
            unbuilt = run.crew.describe_unbuilt() if backward is not None else ""
            tally.send(f"the end of {hook}{unbuilt}", flags, run.batch.load.checksum, run.crew.changed_buffers())

        seat.in_step, seat.coupled = True, False
        try:
            for piece in pieces:
                output, logs = self._forward(seat, piece, hook, args, watch and first_seat)
                loss = loss_of(output) if backward is not None else None
                tally.add(piece.rows, loss, terms_of(run, loss, piece, output), logs if piece.rows else ())
                # A seat that may yet run out of memory cannot speak before its backward.
                sent = piece is pieces[-1] and not self._halves
                if sent:
                    send()
                if backward is not None:
                    backward.of_piece(seat, tally, loss, is_last=piece is pieces[-1], sent=sent)
                outputs.append(output if len(pieces) == 1 else apply_to_collection(output, Tensor, Tensor.detach))
            if self._halves:
                send()
        except (RuntimeError, MemoryError) as error:
            if not (self._halves and is_out_of_memory(error)):
                raise
            tally = self._tally(seat)
            tally.add(max(piece.rows for piece in pieces))
            send(OUT_OF_MEMORY)
        finally:
            seat.in_step, seat.anchors, seat.logs = False, [], None
        tally.shares()
        return tally, outputs

    def _forward(
        self, seat: Seat, piece: Piece, hook: str, args: tuple[Any, ...], watch: bool
    ) -> tuple[Any, list[Any]]:
        run = self._run
        seed = derive_seed(run.batch.seed, piece.start)
        seed_device(seed, seat.device)
        if len(run.crew.seats) == 1:
            seed_host(seed)
        before = random_state(seat.device) if watch else None
        seat.standing_in, seat.logs, self._piece = not piece.rows, [], piece
        if hook == "predict_step":
            output = self._predict(seat, piece, args)
        else:
            output = call_step(run.strategy, seat.module, hook, piece.batch, *args)
        logs, seat.logs = seat.logs, None
        if watch and before != random_state(seat.device):
            note_random_draws(run, hook)
        return output, logs

    def _predict(self, seat: Seat, piece: Piece, args: tuple[Any, ...]) -> Any:
        """Without stand-ins. Micro-batches exchange nothing within the step, so nobody has to wait for them."""
        run = self._run
        idle = () if seat.micro_batched else run.batch.idle_devices()
        if not piece.rows:
            if idle:
                wait_for_the_busy(seat.group)
            return None
        with among_the_busy(seat, idle) if idle else nullcontext():
            return call_step(run.strategy, seat.module, "predict_step", piece.batch, *args)

    def manual_backward(self, loss: Tensor, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        run, seat = self._run, self._run.crew.seats[0]
        if not seat.in_step or self._piece is None:
            raise ConfigurationError("manual_backward is weighted by the step's slice, so call it in training_step.")
        tally, backward = self._tally(seat), Backward(run, optimizer, args=args, kwargs=kwargs)
        tally.add(self._piece.rows, loss.sum(), terms_of(run, loss, self._piece))
        tally.send(f"manual_backward{run.crew.describe_unbuilt()}")
        backward.of_piece(seat, tally, loss, is_last=True, sent=True)
        backward.finish([tally])
        self._losses.append(tally)
        return loss.detach()

    def _output(self, outputs: list[Any], loss: Tensor | None, *, automatic: bool) -> Any:
        """What Lightning and the batch-end hooks get: the pieces' outputs as one, with the global batch's loss."""
        batch = self._run.batch
        if not automatic:
            return batch.join(outputs, "outputs") if batch.watched and len(outputs) > 1 else outputs[0]
        if loss is None:
            return None
        extras = [dict(output) if isinstance(output, Mapping) else {} for output in outputs]
        if batch.watched and len(extras) > 1:
            own = ("loss", "loss_weight")
            extras = [batch.join([{k: v for k, v in extra.items() if k not in own} for extra in extras], "outputs")]
        return {**extras[0], "loss": loss}

    def _prepare_undo(self) -> Callable[[], None]:
        """A function that takes back the metric updates and list items of an attempt."""
        metrics = self._run.metrics.snapshot()
        lists = [(value, len(value)) for value in vars(self._run.module).values() if type(value) is list]

        def undo() -> None:
            self._run.crew.gradients.discard()
            metrics.restore()
            for items, length in lists:
                del items[length:]

        return undo

    def _halve(self, reports: list[Report]) -> None:
        run = self._run
        rows = max(report.pieces[0].rows for report in reports if report.flags & OUT_OF_MEMORY)
        if rows <= 1:
            raise DPXError(
                f"Out of memory at step {run.trainer.global_step} with micro-batches of 1 sample. Use a smaller model "
                "or input, activation checkpointing, or shard_optimizer=True."
            )
        run.crew.layout.micro_batch_size = (rows + 1) // 2
        if run.group.rank == 0:
            warn(f"Out of memory with {rows} samples at once. All ranks go on in micro-batches of {(rows + 1) // 2}.")
        gc.collect()
        torch.cuda.empty_cache()
        run.batch.recut()


def require_same_batches(checksums: Sequence[int], step: int) -> None:
    if len(set(checksums)) > 1:
        raise ConfigurationError(
            f"The ranks drew different global batches at step {step}, so their slices do not fit together. If the "
            "sampler or stream shards by rank, say so with Trainer(use_distributed_sampler=False). If it shuffles with "
            "an unseeded generator of its own, seed that, keep it as an attribute of the sampler, or draw from the "
            "global ones, which the strategy seeds."
        )


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or "out of memory" in text
        or "can't allocate memory" in text
    )
