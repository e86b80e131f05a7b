"""What lies under ``self.log``: calls are held back, reduced over slices, and then played to Lightning."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_dpx.adapter.lightning_types import Trainer, _ResultMetric
from lightning_dpx.comm.rank import current_rank
from lightning_dpx.dealing.guards import needs_order
from lightning_dpx.devices import as_scalar, widest_float
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.step.base import Step
from lightning_dpx.sync.logs import Log, LogKey, Reduced, as_logged
from lightning_dpx.sync.metrics import Metrics, last_forward_value, set_last_forward_value
from lightning_dpx.sync.report import exchange_logs

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}


class RunningValue(NamedTuple):
    """One of the training epoch's reductions. Both tensors are None for a torchmetrics object."""

    key: LogKey
    total: Tensor | None
    weight: Tensor | None


class Logs:
    """Holds ``self.log`` calls back until the ranks have reduced them.

    Dicts keyed by a bool have one entry for training, and one for evaluation.
    """

    def __init__(self, trainer: Trainer, parallelism: Parallelism, metrics: Metrics) -> None:
        epoch_loop = trainer.fit_loop.epoch_loop
        outside_fit = trainer.test_loop if trainer.state.fn == "test" else trainer.validate_loop
        evaluation_loop = epoch_loop.val_loop if trainer.state.fn == "fit" else outside_fit
        self.results = {True: epoch_loop._results, False: evaluation_loop._results}
        self.rows_seen = {True: 0, False: 0}  # In the current training epoch, and in the current evaluation.
        self.step: Step | None = None  # The one under way, whose rows weigh what hooks log.
        self._trainer = trainer
        self._parallelism = parallelism
        self._metrics = metrics
        self._lightnings_log: dict[bool, Callable[..., None]] = {key: own.log for key, own in self.results.items()}
        self.held: list[Log] = []  # Logged by hooks since the ranks last met.
        self._slots: dict[LogKey, str] = {}  # Where Lightning keeps each value.
        self._logged_metrics: dict[str, Metric] = {}

    # Holding back

    def hold(self, training: bool, hook: str, name: str, value: Tensor | Metric, settings: dict[str, Any]) -> None:
        rank = current_rank()
        is_replica = rank is not None and rank.module is not self._parallelism.module
        if settings["rank_zero_only"] or settings["sync_dist_group"] is not None:
            needs_order("logs with rank_zero_only or sync_dist_group")
            if not is_replica:
                self._lightnings_log[training](hook, name, value, **settings)
            return

        key = LogKey(
            training,
            hook,
            name,
            self.results[training].dataloader_idx,
            settings["prog_bar"],
            settings["logger"],
            settings["on_step"],
            settings["on_epoch"],
            _reduction(name, settings["reduce_fx"]),
            settings["add_dataloader_idx"],
            settings["metric_attribute"] if isinstance(value, Metric) else None,
        )
        number = None if isinstance(value, Metric) else value
        state = None
        if isinstance(value, Metric):
            assert key.metric is not None
            if key.metric not in self._metrics.by_name:
                needs_order(f"logs the metric {key.metric}, which the module does not hold")
            if not is_replica or key.metric not in self._metrics.by_name:
                self._logged_metrics[key.metric] = value
            if key.on_step:
                number = last_forward_value(value)
                state = None if self._parallelism.home.has_global_view else self._metrics.batch_state(value)
        size = settings["batch_size"]
        if hasattr(size, "item"):
            size = size.item()
        is_double = number is not None and number.dtype == torch.float64
        held = Log(key, number, size, is_double, state)

        if rank is not None and rank.forward.logs is not None:
            rank.forward.logs.append(held)
            return
        needs_order("logs from a hook in its backward")
        self.held.append(held)
        if self._parallelism.group.size == 1:
            self.flush("", 0)

    def flush(self, where: str, flags: int) -> int:
        """Reduce what hooks have logged, weighted by the samples that each rank has behind it. Returns all flags."""
        held = self.held
        self.held = []
        if self.step is None:
            rows = self.rows_seen[self._trainer.training]
        elif not (rows := self.step.rows):
            held = []
        if self._parallelism.group.size == 1:
            logs = as_logged(held, rows)
        else:
            outcome = exchange_logs(self._parallelism.home, where, rows, held, flags)
            logs = outcome.logs()
            flags = outcome.flags.raised
        self.apply([each._replace(batch_size=each.batch_size or 1) for each in logs])
        return flags

    def compute_epoch_metrics(self) -> None:
        """Compute the logged metrics on all ranks. Left to a progress bar, rank 0 would sync them alone."""
        if self._parallelism.group.size == 1:
            return
        for _, result in self.results[self._trainer.training].valid_items():
            if not result.is_tensor and result.meta.on_epoch and result.meta.sync.should:
                result.compute()

    # Playing to Lightning

    def apply(self, values: Sequence[Reduced]) -> None:
        device = self._parallelism.home.device
        for key, number, batch_size, is_double, states in values:
            dtype = widest_float(device) if is_double else torch.float32
            tensor = None if number is None else as_scalar(number, dtype, device)
            if key.metric is None:
                assert tensor is not None
                self._log(key, tensor, batch_size)
                continue
            metric = (self._metrics.by_name | self._logged_metrics)[key.metric]
            if key.on_step:
                if states:
                    with self._trainer.precision_plugin.tensor_init_context():  # The default dtype of the step.
                        tensor = self._metrics.value_of(metric, states)
                set_last_forward_value(metric, tensor)
            self._log(key, metric, batch_size)

    def _log(self, key: LogKey, value: Tensor | Metric, batch_size: int) -> None:
        results = self.results[key.training]
        slot = self._slots.get(key)
        if slot is not None and slot in results:  # Lightning's own path checks and moves the whole record each time.
            results.update_metrics(slot, value, batch_size)
            return
        current = results.dataloader_idx
        results.dataloader_idx = key.dataloader_idx
        self._lightnings_log[key.training](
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
            # Together, these two mean that Lightning neither reduces the value again nor advises sync_dist.
            sync_dist=True,
            rank_zero_only=True,
        )
        results.dataloader_idx = current
        self._slots[key] = f"{key.hook}.{key.name}"
        if key.add_dataloader_idx and key.dataloader_idx is not None:
            self._slots[key] += f".{key.dataloader_idx}"

    # Checkpoints

    def _live(self, training: bool) -> list[tuple[LogKey, _ResultMetric]]:
        results = self.results[training]
        slots = ((key, results.get(slot)) for key, slot in self._slots.items() if key.training == training)
        return [(key, result) for key, result in slots if result is not None and not result.has_reset]

    def running(self) -> list[RunningValue]:
        return [
            RunningValue(key, result.value if result.is_tensor else None, getattr(result, "cumulated_batch_size", None))
            for key, result in self._live(True)
            if key.on_epoch
        ]

    def metrics_to_be_reset(self, *, training: bool) -> set[str]:
        return {key.metric for key, _ in self._live(training) if key.metric is not None}

    def resume(self, saved: Sequence[Sequence[Any]]) -> None:
        for fields, total, weight, is_double in saved:
            key = LogKey(*fields)
            if key.metric is None or key.metric in self._metrics.by_name:
                self.apply([Reduced(key, total / weight if weight else total, weight or 0, is_double, [])])
                set_last_forward_value(self.results[True][self._slots[key]], None)


def _reduction(name: str, reduce_fx: object) -> str:
    given = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    if given not in _REDUCTIONS:
        raise ConfigurationError(f"self.log({name!r}) has reduce_fx={reduce_fx!r}. Use mean, sum, min or max.")
    return _REDUCTIONS[given]
