"""``verify``: try a model on one device and on several, and say whether and why the runs differ."""

from dataclasses import dataclass, replace
from typing import Any

from lightning_dpx.adapter.namespace import namespace_of
from lightning_dpx.diagnostics.diagnosis import explain, first_difference, gradient_distance
from lightning_dpx.diagnostics.recording import Trial
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.strategies.factory import make_strategy

# Relative. Faults show as 1e-3 and far more, and one step's rounding stays well below these.
_DOUBLE_TOLERANCE = 1e-7
_SINGLE_TOLERANCE = 2e-4


@dataclass(frozen=True, kw_only=True)
class Verification:
    """True when the runs agree. It prints as the diagnosis."""

    agrees: bool
    devices: int
    steps: int
    precision: str
    gradient_distance: float | None = None  # The largest over the steps, relative to the gradient's size.
    step: int | None = None  # The first that differs, counted from 0.
    difference: str | None = None
    cause: str | None = None
    fix: str | None = None

    def __bool__(self) -> bool:
        return self.agrees

    def __str__(self) -> str:
        runs = f"on 1 and {self.devices} devices"
        if self.agrees:
            return (
                f"The same run {runs}: samples, loss and gradients agree over {self.steps} steps in {self.precision} "
                f"(gradients within {self.gradient_distance:.1e} of their size)."
            )
        lines = [f"Not the same run {runs}. First at step {self.step}: {self.difference}.", f"Cause: {self.cause}."]
        return "\n".join(lines + [f"Fix: {self.fix}."] * (self.fix is not None))


def verify(
    model: Any,
    data: Any = None,
    *,
    devices: int = 2,
    steps: int = 3,
    strategy: str = "dpx_ddp",
    trainer: dict[str, Any] | None = None,
    **options: Any,
) -> Verification:
    """Run a few training steps on one CPU device and on ``devices``, and compare samples, loss and gradients.

    The steps run in other processes, in float64 where the model allows, so ``model`` and ``data`` stay untouched.

    Args:
        model: A LightningModule of either namespace.
        data: What you would pass to ``Trainer.fit``: loaders, a datamodule, or None if the model has its own.
        strategy: ``"dpx_ddp"`` or ``"dpx_dp"``.
        trainer: Arguments of the Trainer that shape a step, such as ``accumulate_grad_batches``.
        options: The strategy's options.
    """
    for name, value, least in (("devices", devices, 2), ("steps", steps, 1)):
        if not isinstance(value, int) or value < least:
            raise ConfigurationError(f"verify got {name}={value!r}. Pass a whole number of at least {least}.")
    model = getattr(model, "_orig_mod", model)
    make_strategy(strategy, namespace_of(model), **options)  # Checks the options here, with a plain error.
    seed = 0 if options.get("seed") is None else options["seed"]
    options = {**options, "seed": seed, "num_workers": 0, "pin_memory": False}
    trial = Trial(model, data, "dpx_dp" if strategy == "dpx_dp" else "dpx_ddp", devices, steps, options, trainer or {})
    if (one := trial.record(devices=1)).error:
        trial = replace(trial, precision="32-true")
        one = trial.record(devices=1)
    if one.error or not one.steps:
        raise ConfigurationError(f"The model does not train on one CPU device: {one.error or 'it takes no step'}")

    many = trial.record()
    single = trial.precision != "64-true" or one.single_precision
    tolerance = _SINGLE_TOLERANCE if single else _DOUBLE_TOLERANCE
    result = Verification(
        agrees=False, devices=devices, steps=len(one.steps), precision="float32" if single else "float64"
    )
    if many.error:
        return replace(result, step=len(many.steps), difference="the run fails", cause=many.error.rstrip("."))
    result = replace(result, gradient_distance=max(map(gradient_distance, one.steps, many.steps), default=0.0))
    if (difference := first_difference(one, many, tolerance)) is None:
        return replace(result, agrees=True)
    cause, fix = explain(trial, one, many, difference, tolerance)
    verb = "differs" if difference.what == "loss" else "differ"
    return replace(
        result,
        step=difference.step,
        difference=f"the {difference.what} {verb} ({difference.detail})",
        cause=cause,
        fix=fix,
    )
