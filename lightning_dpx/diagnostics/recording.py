"""Run a short epoch with its validation, and note all that the device count could change."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.data.fingerprint import index_checksum
from lightning_dpx.diagnostics.observations import Kind, Moment, Recording, Sketch
from lightning_dpx.diagnostics.short_epoch import ShortEpoch
from lightning_dpx.diagnostics.short_fit import STOCK, ShortFit
from lightning_dpx.optim.sharding import parameters_of
from lightning_dpx.patching import Patches
from lightning_dpx.strategies.base import SameRun

_LOGS_AND_VALIDATES = {"log_every_n_steps": 1, "val_check_interval": 1.0, "check_val_every_n_epoch": 1}


def record(fit: ShortFit, *, probes: bool = False) -> Recording:
    """Run the fit, and return rank 0's recording. ``probes``: in evaluation mode, and with each slice's gradient."""
    recorder = _Prober(fit) if probes else _Recorder(fit)
    first, *others = fit.run(recorder, recorder.recording, on_metrics=recorder.take_logs, **_LOGS_AND_VALIDATES)
    for other in others:
        first.error = first.error or other.error
        for batch in first.input_squares.keys() & other.input_squares.keys():
            first.input_squares[batch] += other.input_squares[batch]
        for moment in first.slice_gradients.keys() & other.slice_gradients.keys():
            first.slice_gradients[moment] += other.slice_gradients[moment]
    return first


@torch.no_grad()
def _share_gradients(fit: ShortFit, moment: Moment, gradients: Mapping[str, Tensor]) -> None:
    """Overwrite the gradients with those of the first one-device run, so that rounding cannot look like a fault.

    Adam turns the rounding noise of a gradient that should be zero into a full step. With the same gradients, weights,
    buffers and metrics can differ only for a real reason. The first run takes the rounded values too.
    """
    path = fit.folder / f"{fit.precision}-{moment.batch}-{moment.repeat}.pt"
    dense = {name: each for name, each in gradients.items() if each.is_floating_point() and not each.is_sparse}
    if fit.devices == 1 and not path.exists():  # After a NaN there would be nothing left to compare.
        torch.save({name: each.nan_to_num(0, 0, 0).bfloat16() for name, each in dense.items()}, path)
    for name, shared in torch.load(path, weights_only=True).items() if path.exists() else ():
        if name in dense and dense[name].shape == shared.shape:
            dense[name].copy_(shared)


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in values.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # A logger takes other things too.
            numbers[str(name)] = float(value)
    return numbers


def _sketches(tensors: Mapping[str, Tensor]) -> dict[str, Sketch]:
    return {name: Sketch.of(tensor) for name, tensor in tensors.items() if not is_lazy(tensor)}


def _parameters(trainer: Trainer, module: nn.Module) -> dict[str, Tensor]:
    named: dict[str, Tensor] = dict(module.named_parameters())
    known = set(named.values())
    outside = [each for optimizer in trainer.optimizers for each in parameters_of(optimizer) if each not in known]
    return named | {f"parameter {number} outside the module": each for number, each in enumerate(outside)}


def _rates(trainer: Trainer) -> dict[str, float]:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return _numbers({f"group {number}": group.get("lr") for number, group in enumerate(groups)})


def _attributes(module: nn.Module) -> dict[str, float]:
    layers = [(prefix, layer) for prefix, layer in module.named_modules(prefix="self") if not isinstance(layer, Metric)]
    return {
        f"{prefix}.{name}": float(value)
        for prefix, layer in layers
        for name, value in vars(layer).items()
        if type(value) in (int, float)
    }


class _Recorder:
    """The hooks that make a recording.

    They must not ask for the rank or compute with the batch: that would change which view runs, and how.
    """

    def __init__(self, fit: ShortFit) -> None:
        self.recording = Recording()
        self._fit = fit
        self._batch = 0
        self._place: tuple[int, int] | None = None
        self._step = 0
        self._repeats: Counter[Kind] = Counter()
        self._is_validating = False
        self._training_names: set[str] = set()
        self._validation_names: set[str] = set()

    def _observe(self, kind: Kind, values: dict[str, Any]) -> Moment:
        moment = Moment(self._batch, kind, self._repeats[kind])
        self._repeats[kind] += 1
        self.recording.observations[moment] = values
        self.recording.step_at[moment] = self._step
        return moment

    def setup(self, trainer: Trainer, module: nn.Module, stage: str) -> None:
        self._strategy = None if self._fit.strategy == STOCK else cast("SameRun", trainer.strategy)
        Patches().wrap(trainer.strategy, "process_dataloader", ShortEpoch(trainer, self._fit, self.recording).shorten)

    def take_logs(self, metrics: Mapping[str, object]) -> None:
        self._observe("validation values" if self._is_validating else "logged values", _numbers(metrics))

    def _observe_state(self, trainer: Trainer, module: nn.Module) -> None:
        """Observe all that lasts from batch to batch. Call it where all hooks of a batch have run."""
        self._observe("learning rate", _rates(trainer))
        self._observe("weights", _sketches(_parameters(trainer, module)))
        saved = module.state_dict()  # Other buffers are caches, whose size may follow a slice's padding.
        self._observe("buffers", _sketches({name: buffer for name, buffer in module.named_buffers() if name in saved}))
        self._observe("attributes", _attributes(module))
        logged = {key: value for key, value in trainer.callback_metrics.items() if key not in self._validation_names}
        self._observe("logged values", _numbers(logged))

    def _note_plan(self) -> None:
        if self._strategy is not None and (plan := self._strategy.plan) is not None:
            self.recording.view = plan.view
            self.recording.view_reason = plan.view_reason
            self.recording.evaluation_view = plan.evaluation_view if "val" in self.recording.passes else None
            self.recording.dealt = self._strategy.parts.steps.dealing.stages_that_dealt()
            self.recording.notes = dict(self._strategy.parts.parallelism.notes.by_topic)

    # Training

    def on_train_epoch_start(self, trainer: Trainer, module: nn.Module) -> None:
        self.recording.is_ending = False

    def on_train_batch_start(self, trainer: Trainer, module: nn.Module, batch: object, batch_idx: int) -> None:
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
        if self._strategy is None:
            return
        assert self._strategy.parts.steps.current is not None
        loaded = self._strategy.parts.steps.current.loaded
        indices = 0 if loaded.indices is None else index_checksum(loaded.indices)
        self._observe("samples", {"size": loaded.size, "indices": indices})
        real = [micro_batch.batch for own in loaded.micro_batches for micro_batch in own if micro_batch.rows]
        tensors: list[Tensor] = []
        apply_to_collection(real, Tensor, tensors.append, allow_frozen=True)
        plain = [each for each in tensors if type(each) is Tensor and each.is_floating_point()]
        self.recording.input_squares[self._batch] = sum(float(each.detach().double().square().sum()) for each in plain)

    def on_before_backward(self, trainer: Trainer, module: nn.Module, loss: Tensor) -> None:
        self.recording.single_precision |= loss.dtype != torch.float64

    def on_after_backward(self, trainer: Trainer, module: nn.Module) -> None:
        self._step = trainer.global_step
        if self._strategy is not None:
            self._observe("loss", {"loss": float(self._strategy.parts.steps.last_loss)})

    def on_before_optimizer_step(self, trainer: Trainer, module: nn.Module, optimizer: Optimizer) -> None:
        self._step = trainer.global_step
        stepped = set(parameters_of(optimizer))
        parameters = _parameters(trainer, module).items()
        gradients = {name: each.grad for name, each in parameters if each in stepped and each.grad is not None}
        moment = self._observe("gradients", _sketches(gradients))
        self._observe("learning rate", _rates(trainer))
        _share_gradients(self._fit, moment, gradients)

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self.recording.steps = trainer.global_step
        if trainer.global_step >= self._fit.steps:
            self.recording.is_ending = True
            # The first epoch goes on to its last batch.
            trainer.should_stop |= trainer.current_epoch > 0 or trainer.is_last_batch

    def on_train_epoch_end(self, trainer: Trainer, module: nn.Module) -> None:
        self.recording.is_ending = True
        trainer.should_stop |= trainer.global_step >= self._fit.steps

    def on_train_end(self, trainer: Trainer, module: nn.Module) -> None:
        self._observe_state(trainer, module)
        self._note_plan()

    def on_exception(self, *_: object) -> None:
        if self._batch:
            self._note_plan()

    # Validation

    def on_validation_start(self, trainer: Trainer, module: nn.Module) -> None:
        self.recording.is_ending = True
        self._observe_state(trainer, module)
        self._training_names = trainer.callback_metrics.keys() - self._validation_names
        self._is_validating = True

    def on_validation_end(self, trainer: Trainer, module: nn.Module) -> None:
        logged = trainer.callback_metrics
        self._validation_names = logged.keys() - self._training_names
        self._observe("validation values", _numbers({key: logged[key] for key in sorted(self._validation_names)}))
        self._is_validating = False


class _Prober(_Recorder):
    """A recorder that also notes the gradient of each backward, before the ranks combine it.

    It runs in evaluation mode, which turns dropout off, and keeps BatchNorm from mixing the slices' gradients.
    """

    def on_train_start(self, trainer: Trainer, module: nn.Module) -> None:
        self._backwards: list[dict[str, Tensor]] = []  # Since the last optimizer step.
        module.eval()
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and not is_lazy(parameter):
                parameter.register_hook(partial(self._add, name))

    def _add(self, name: str, gradient: Tensor) -> None:
        for latest in self._backwards[-1:]:
            latest[name] = Sketch.of(gradient).bins + latest.get(name, 0)

    def on_before_backward(self, trainer: Trainer, module: nn.Module, loss: Tensor) -> None:
        super().on_before_backward(trainer, module, loss)
        self._backwards.append({})

    def on_before_optimizer_step(self, trainer: Trainer, module: nn.Module, optimizer: Optimizer) -> None:
        self.recording.slice_gradients[Moment(self._batch, "gradients", self._repeats["gradients"])] = self._backwards
        self._backwards = []
        super().on_before_optimizer_step(trainer, module, optimizer)
