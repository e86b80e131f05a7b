"""The seam under ``self.log``: calls are held back, reduced over slices, and then played to Lightning."""

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import torch
from torchmetrics import Metric

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.sync.logs import Log, LogKey, Reduced, reduce_logs
from lightning_dpx.sync.seat import current_seat
from lightning_dpx.sync.shares import Shares
from lightning_dpx.sync.tally import Tally

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}


class Logs:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._held: list[Log] = []  # Logged by hooks since the ranks last met.
        self._results: dict[bool, Any] = {}  # Lightning's collections, for training and for evaluation.
        self._play: dict[bool, Callable[..., None]] = {}
        self._slots: dict[LogKey, str] = {}  # Where Lightning keeps each value.
        self._metrics: dict[str, Metric] = {}
        self.rows_seen = {True: 0, False: 0}  # In the current training epoch, and in the current evaluation.

    def install(self) -> None:
        run, trainer = self._run, self._run.trainer
        epoch_loop = trainer.fit_loop.epoch_loop
        evaluation = (
            epoch_loop.val_loop if run.trains else trainer.test_loop if trainer.testing else trainer.validate_loop
        )
        self._results = {True: epoch_loop._results, False: evaluation._results}
        for training, results in self._results.items():
            self._play[training] = results.log
            run.patches.wrap(results, "log", torch.compiler.disable(partial(self._hold, training)))
        if run.module._compiler_ctx is not None:  # Dynamo fails on the signature check inside self.log.
            run.patches.replace(run.module, "log", torch.compiler.disable(run.module.log))
        logging = trainer._logger_connector
        run.patches.after(logging, "epoch_end_reached", lambda: self.end_epoch("the end of an epoch's batches"))
        run.patches.before(logging, "on_epoch_end", lambda: self.end_epoch("the end of an epoch's hooks"))

    def _hold(
        self, training: bool, log: Callable[..., None], hook: str, name: str, value: Any, **settings: Any
    ) -> None:
        run, seat = self._run, current_seat()
        if settings["rank_zero_only"] or settings["sync_dist_group"] is not None:
            if seat is None or seat.module is run.module:  # Not from a replica.
                log(hook, name, value, **settings)
            return
        reduce_fx = settings["reduce_fx"]
        reduction = _REDUCTIONS.get(
            reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
        )
        if reduction is None:
            raise ConfigurationError(f"self.log({name!r}) has reduce_fx={reduce_fx!r}. Use mean, sum, min or max.")
        attribute = state = None
        if isinstance(value, Metric):
            attribute = settings["metric_attribute"]
            if seat is None or seat.module is run.module or attribute not in run.metrics.by_name:
                self._metrics[attribute] = value
            state = run.metrics.batch_state(value) if settings["on_step"] else None
            value = value._forward_cache if settings["on_step"] and is_scalar(value._forward_cache) else None
        key = (
            training,
            hook,
            name,
            self._results[training].dataloader_idx,
            settings["prog_bar"],
            settings["logger"],
            settings["on_step"],
            settings["on_epoch"],
            reduction,
            settings["add_dataloader_idx"],
            attribute,
        )
        size = settings["batch_size"]
        size = size if size is None or isinstance(size, int) else size.item() if hasattr(size, "item") else size
        held = Log(key, value, size, value is not None and value.dtype == torch.float64, state)
        if seat is not None and seat.logs is not None:
            seat.logs.append(held)
            return
        self._held.append(held)
        if run.group.size == 1:
            self.flush("", 0)

    def flush(self, where: str, flags: int) -> int:
        """Reduce what hooks have logged, weighted by the samples that each rank has behind it. Returns all flags."""
        run = self._run
        held, self._held = self._held, []
        in_batch = hasattr(run, "batch")
        rows = run.batch.rows if in_batch else self.rows_seen[run.trainer.training]
        tally = Tally(run.crew.home, 0, lambda reports: Shares([], reports, None, []), skips_nonfinite=False)
        tally.add(rows, logs=() if in_batch and not rows else held)
        tally.send(where, flags)
        reports = tally.shares().reports
        self.apply([each._replace(batch_size=each.batch_size or 1) for each in reduce_logs(reports)])
        return reduce(or_, (report.flags for report in reports))

    def end_epoch(self, where: str) -> None:
        """Compute the epoch's values on all ranks now. Left to a progress bar, rank 0 would sync metrics alone."""
        self._run.agree(where)
        results = self._results[self._run.trainer.training]
        for _, result in results.valid_items() if self._run.group.size > 1 else ():
            if not result.is_tensor and result.meta.on_epoch and result.meta.sync.should:
                result.compute()

    def apply(self, values: list[Reduced]) -> None:
        run = self._run
        for key, number, batch_size, double, states in values:
            value: Any = None
            if number is not None:
                value = torch.full(
                    (), number, dtype=torch.float64 if double else torch.float32, device=run.crew.home.device
                )
            if key.metric is not None:
                metric = (self._metrics if key.metric in self._metrics else run.metrics.by_name)[key.metric]
                if key.on_step:
                    with run.strategy.precision_plugin.tensor_init_context():  # The default dtype of the step.
                        metric._forward_cache = run.metrics.value_of(metric, states) if len(states) > 1 else value
                value = metric
            self._log(key, value, batch_size)

    def _log(self, key: LogKey, value: Any, batch_size: int) -> None:
        results = self._results[key.training]
        slot = self._slots.get(key)
        if slot in results:  # Lightning's own path checks and moves the whole record each time.
            results.update_metrics(slot, value, batch_size)
            return
        current, results.dataloader_idx = results.dataloader_idx, key.dataloader_idx
        # Together, these two mean that Lightning neither reduces the value again nor advises sync_dist.
        self._play[key.training](
            key.hook,
            key.name,
            value,
            prog_bar=key.prog_bar,
            logger=key.logger,
            on_step=key.on_step,
            on_epoch=key.on_epoch,
            reduce_fx=key.reduction,
            add_dataloader_idx=key.add_dataloader_idx,
            batch_size=batch_size,
            metric_attribute=key.metric,
            sync_dist=True,
            rank_zero_only=True,
        )
        results.dataloader_idx = current
        suffix = f".{key.dataloader_idx}" if key.add_dataloader_idx and key.dataloader_idx is not None else ""
        self._slots[key] = f"{key.hook}.{key.name}{suffix}"

    def _live(self, training: bool) -> list[tuple[LogKey, Any]]:
        results = self._results.get(training, {})
        slots = ((key, results.get(slot)) for key, slot in self._slots.items() if key.training == training)
        return [(key, result) for key, result in slots if result is not None and not result.has_reset]

    def running(self) -> list[tuple[LogKey, Any, Any]]:
        """The key, total and weight of each of the training epoch's reductions."""
        return [
            (key, result.value if result.is_tensor else None, getattr(result, "cumulated_batch_size", None))
            for key, result in self._live(True)
            if key.on_epoch
        ]

    def metrics_to_be_reset(self, *, training: bool) -> set[str]:
        return {key.metric for key, _ in self._live(training) if key.metric is not None}

    def resume(self, saved: list[list[Any]]) -> None:
        for fields, total, weight, double in saved:
            key = LogKey(*fields)
            if key.metric is None or key.metric in self._run.metrics.by_name:
                self.apply([Reduced(key, total / weight if weight else total, weight or 0, double, [])])
                self._results[True][self._slots[key]]._forward_cache = None


def is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1
