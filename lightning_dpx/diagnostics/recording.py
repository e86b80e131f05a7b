"""Run a short epoch with its validation, and note all that the device count could change."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_dpx.adapter.namespace import find, namespace_of
from lightning_dpx.data.fingerprint import index_checksum
from lightning_dpx.data.sliced_loader import GlobalBatch
from lightning_dpx.diagnostics.leash import Leash
from lightning_dpx.diagnostics.observations import Kind, Moment, Observation, Recording, Sketch, Value
from lightning_dpx.diagnostics.shortcut import Shortcut
from lightning_dpx.diagnostics.trial import STOCK, Trial
from lightning_dpx.optim.sharding import parameters_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from lightning_dpx.strategies.base import SameRun

_VALIDATES_EVERY_EPOCH = {"val_check_interval": 1.0, "check_val_every_n_epoch": 1}


def record(trial: Trial, leash: Leash, *, probes: bool = False) -> Recording:
    """Rank 0's recording. ``probes``: in evaluation mode, and with each slice's own gradient."""
    first, *others = trial.on_ranks(partial(_record_rank, leash=leash, probes=probes))
    for other in others:
        first.error = first.error or other.error
        for batch in first.energy.keys() & other.energy.keys():
            first.energy[batch] += other.energy[batch]
        for moment in first.parts.keys() & other.parts.keys():
            first.parts[moment] += other.parts[moment]
    return first


def _record_rank(trial: Trial, *, leash: Leash, probes: bool) -> Recording:
    recorder = (_Prober if probes else _Recorder)(trial, leash)
    recording = recorder.recording

    def prepare(trainer: Trainer) -> None:
        shortcut = Shortcut(trainer, trial, recording)
        strategy = trainer.strategy
        vars(strategy)["process_dataloader"] = partial(shortcut.process_dataloader, strategy.process_dataloader)

    logger = trial.settings.get("logger") is not False and _logger(trial, str(leash.folder), recorder.take_logs)
    recording.error = trial.fit(recorder, prepare, logger=logger, log_every_n_steps=1, **_VALIDATES_EVERY_EPOCH)
    return recording


def _logger(trial: Trial, folder: str, take: Callable[[Mapping[str, object]], None]) -> object:
    """In place of the user's. It hands on numbers, and swallows images and the like."""

    class Listening(find(namespace_of(trial.model), "loggers.logger.DummyLogger")):  # type: ignore[misc]
        save_dir = log_dir = folder

        def log_metrics(self, metrics: Mapping[str, object], step: int | None = None) -> None:
            take(metrics)

    return Listening()


def _numbers(values: Mapping[str, Any]) -> dict[str, Value]:
    numbers: dict[str, Value] = {}
    for name, value in values.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # A logger takes other things too.
            numbers[str(name)] = float(value)
    return numbers


def _sketches(tensors: Mapping[str, Tensor]) -> dict[str, Value]:
    return {name: Sketch.of(tensor) for name, tensor in tensors.items() if not is_lazy(tensor)}


def _parameters(trainer: Trainer, module: nn.Module) -> dict[str, Tensor]:
    named: dict[str, Tensor] = dict(module.named_parameters())
    known = set(named.values())
    outside = [each for optimizer in trainer.optimizers for each in parameters_of(optimizer) if each not in known]
    return named | {f"parameter {number} outside the module": each for number, each in enumerate(outside)}


def _rates(trainer: Trainer) -> dict[str, Value]:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return _numbers({f"group {number}": group.get("lr") for number, group in enumerate(groups)})


def _saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The others are caches, whose size may follow a slice's padding and do no harm."""
    saved = module.state_dict()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved}


def _attributes(module: nn.Module) -> dict[str, Value]:
    layers = [(prefix, layer) for prefix, layer in module.named_modules(prefix="self") if not isinstance(layer, Metric)]
    return {
        f"{prefix}.{name}": float(value)
        for prefix, layer in layers
        for name, value in vars(layer).items()
        if type(value) in (int, float)
    }


class _Recorder:
    """Its hooks must not ask for the rank or compute with the batch: that would change which view runs, and how."""

    def __init__(self, trial: Trial, leash: Leash) -> None:
        self.recording = Recording()
        self._trial = trial
        self._leash = leash
        self._batch = 0
        self._place: tuple[int, int] | None = None
        self._step = 0
        self._repeats: Counter[Kind] = Counter()
        self._is_validating = False
        self._training_names: set[str] = set()
        self._validation_names: set[str] = set()

    def _observe(self, kind: Kind, values: dict[str, Value]) -> Moment:
        moment = Moment(self._batch, kind, self._repeats[kind])
        self._repeats[kind] += 1
        self.recording.observations[moment] = Observation(self._step, values)
        return moment

    def _strategy(self, trainer: Trainer) -> SameRun | None:
        return None if self._trial.strategy == STOCK else cast("SameRun", trainer.strategy)

    def take_logs(self, metrics: Mapping[str, object]) -> None:
        self._observe("validation values" if self._is_validating else "logged values", _numbers(metrics))

    def _observe_state(self, trainer: Trainer, module: nn.Module) -> None:
        """Call where all hooks of a batch have run."""
        self._observe("learning rate", _rates(trainer))
        self._observe("weights", _sketches(_parameters(trainer, module)))
        self._observe("buffers", _sketches(_saved_buffers(module)))
        self._observe("attributes", _attributes(module))
        logged = trainer.callback_metrics
        self._observe(
            "logged values", _numbers({key: logged[key] for key in logged if key not in self._validation_names})
        )

    def _note_plan(self, trainer: Trainer) -> None:
        if (strategy := self._strategy(trainer)) is not None and (plan := strategy.plan) is not None:
            self.recording.view = plan.view
            self.recording.view_reason = plan.view_reason
            self.recording.evaluation_view = plan.evaluation_view if "val" in self.recording.passes else None
            self.recording.notes = dict(strategy.parts.parallelism.notes.by_topic)

    # Training

    def on_train_epoch_start(self, trainer: Trainer, module: nn.Module) -> None:
        self.recording.is_ending = False

    def _begin_batch(self, trainer: Trainer, module: nn.Module, batch_idx: int) -> None:
        place = (trainer.current_epoch, batch_idx)
        if place == self._place:  # The strategy has taken the batch back, and runs it again.
            observations = self.recording.observations.items()
            self.recording.observations = {at: seen for at, seen in observations if at.batch != self._batch}
        else:
            if self._batch:
                self._observe_state(trainer, module)
            self._batch += 1
        self._place = place
        self._step = trainer.global_step
        self._repeats.clear()

    def on_train_batch_start(self, trainer: Trainer, module: nn.Module, batch: object, batch_idx: int) -> None:
        self._begin_batch(trainer, module, batch_idx)
        if (strategy := self._strategy(trainer)) is not None:
            assert strategy.parts.steps.current is not None
            self._observe_samples(strategy.parts.steps.current.loaded)

    def _observe_samples(self, loaded: GlobalBatch) -> None:
        indices = 0 if loaded.indices is None else index_checksum(loaded.indices)
        self._observe("samples", {"size": loaded.size, "indices": indices})
        real = [micro_batch.batch for own in loaded.micro_batches for micro_batch in own if micro_batch.rows]
        tensors: list[Tensor] = []
        apply_to_collection(real, Tensor, tensors.append, allow_frozen=True)
        plain = [each for each in tensors if type(each) is Tensor and each.is_floating_point()]
        self.recording.energy[self._batch] = sum(float(each.detach().double().square().sum()) for each in plain)

    def on_before_backward(self, trainer: Trainer, module: nn.Module, loss: Tensor) -> None:
        self.recording.single_precision |= loss.dtype != torch.float64

    def on_after_backward(self, trainer: Trainer, module: nn.Module) -> None:
        self._step = trainer.global_step
        if (strategy := self._strategy(trainer)) is not None:
            self._observe("loss", {"loss": float(strategy.parts.steps.last_loss)})

    def on_before_optimizer_step(self, trainer: Trainer, module: nn.Module, optimizer: Optimizer) -> None:
        self._step = trainer.global_step
        stepped = set(parameters_of(optimizer))
        parameters = _parameters(trainer, module).items()
        gradients = {name: each.grad for name, each in parameters if each in stepped and each.grad is not None}
        moment = self._observe("gradients", _sketches(gradients))
        self._observe("learning rate", _rates(trainer))
        self._leash.align(f"{moment.batch}-{moment.repeat}", gradients)

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self.recording.steps = trainer.global_step
        if trainer.global_step >= self._trial.steps:
            self.recording.is_ending = True
            # The first epoch goes on to its last batch.
            trainer.should_stop |= trainer.current_epoch > 0 or trainer.is_last_batch

    def on_train_epoch_end(self, trainer: Trainer, module: nn.Module) -> None:
        self.recording.is_ending = True
        trainer.should_stop |= trainer.global_step >= self._trial.steps

    def on_train_end(self, trainer: Trainer, module: nn.Module) -> None:
        self._observe_state(trainer, module)
        self._note_plan(trainer)

    def on_exception(self, trainer: Trainer, *_: object) -> None:
        if self._batch:
            self._note_plan(trainer)

    # Validation

    def on_validation_start(self, trainer: Trainer, module: nn.Module) -> None:
        self.recording.is_ending = True
        self._observe_state(trainer, module)
        self._training_names = trainer.callback_metrics.keys() - self._validation_names
        self._is_validating = True

    def on_validation_end(self, trainer: Trainer, module: nn.Module) -> None:
        logged = trainer.callback_metrics
        self._validation_names = logged.keys() - self._training_names
        self._observe(
            "validation values", _numbers({key: logged[key] for key in logged if key in self._validation_names})
        )
        self._is_validating = False


class _Prober(_Recorder):
    """Evaluation mode stills dropout, and keeps BatchNorm from mixing the slices' gradients."""

    def __init__(self, trial: Trial, leash: Leash) -> None:
        super().__init__(trial, leash)
        self._parts: list[dict[str, Sketch]] = []
        self._part: dict[str, Tensor] | None = None

    def on_train_start(self, trainer: Trainer, module: nn.Module) -> None:
        module.eval()
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and not is_lazy(parameter):
                parameter.register_hook(partial(self._add, name))

    def _add(self, name: str, gradient: Tensor) -> None:
        if self._part is not None:
            self._part[name] = gradient.detach().to_dense() + self._part.get(name, 0)

    def _close_part(self) -> None:
        if self._part is not None:
            self._parts.append({name: Sketch.of(gradient) for name, gradient in self._part.items()})
        self._part = None

    def on_before_backward(self, trainer: Trainer, module: nn.Module, loss: Tensor) -> None:
        super().on_before_backward(trainer, module, loss)
        self._close_part()
        self._part = {}

    def on_after_backward(self, trainer: Trainer, module: nn.Module) -> None:
        super().on_after_backward(trainer, module)
        self._close_part()

    def on_before_optimizer_step(self, trainer: Trainer, module: nn.Module, optimizer: Optimizer) -> None:
        self.recording.parts[Moment(self._batch, "gradients", self._repeats["gradients"])] = self._parts
        self._parts = []
        super().on_before_optimizer_step(trainer, module, optimizer)
