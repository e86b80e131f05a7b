"""``verify``: try a model on one device and on several, and say whether and why the runs differ."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_dpx.adapter.namespace import namespace_of
from lightning_dpx.diagnostics import causes, coverage
from lightning_dpx.diagnostics.causes import Cause
from lightning_dpx.diagnostics.comparison import Difference, compare, faults, largest_gradient_distance
from lightning_dpx.diagnostics.diagnosis import explain
from lightning_dpx.diagnostics.observations import LOGS, Sketch
from lightning_dpx.diagnostics.pairs import Pair
from lightning_dpx.diagnostics.progress import Progress
from lightning_dpx.diagnostics.recording import record
from lightning_dpx.diagnostics.remedies import find_remedy
from lightning_dpx.diagnostics.report import Verification
from lightning_dpx.diagnostics.stock_data import check_data
from lightning_dpx.diagnostics.trial import Trial
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.strategies.factory import make_strategy

_MOST_NAMED_ATTRIBUTES = 3


def verify(
    model: Any,
    data: Any = None,
    *,
    devices: int = 2,
    steps: int = 3,
    strategy: str = "dpx_ddp",
    trainer: dict[str, Any] | None = None,
    val_data: Any = None,
    progress: bool = True,
    **options: Any,
) -> Verification:
    """Run the first steps of an epoch, its last batch and its validation on one CPU device and on ``devices``.

    Samples, loss, gradients, learning rate, weights, buffers, and logged and validation values are compared, and the
    data is checked against stock Lightning's. The runs are made in other processes, in float64 where the model allows,
    so ``model`` and ``data`` stay untouched.

    Args:
        model: A LightningModule of either namespace.
        data: What you would pass to ``Trainer.fit``: loaders, a datamodule, or None if the model has its own.
        steps: The optimizer steps before the epoch's last batch.
        strategy: ``"dpx_ddp"`` or ``"dpx_dp"``.
        trainer: Arguments of the Trainer that shape a step, such as ``accumulate_grad_batches``.
        val_data: Validation loaders, unless the model or the datamodule has them.
        progress: Whether to show on standard error how long work goes on.
        options: The strategy's options.
    """
    for name, value, least in (("devices", devices, 2), ("steps", steps, 1)):
        if not isinstance(value, int) or value < least:
            raise ConfigurationError(f"verify got {name}={value!r}. Pass a whole number of at least {least}.")
    model = getattr(model, "_orig_mod", model)
    make_strategy(strategy, namespace_of(model), **options)  # Checks the options here, with a plain error.
    if val_data is not None and hasattr(data, "val_dataloader"):
        raise ConfigurationError(
            f"verify got val_data beside the datamodule {type(data).__name__}, and Lightning takes only one of them. "
            "Return the loader from its val_dataloader()."
        )
    seed = 0 if options.get("seed") is None else options["seed"]
    workers = None if options.get("num_workers") == "auto" else options.get("num_workers")
    trial = Trial(
        model=model,
        data=data,
        val_data=val_data,
        strategy="dpx_dp" if strategy == "dpx_dp" else "dpx_ddp",
        devices=devices,
        steps=steps,
        options={**options, "seed": seed, "num_workers": workers, "pin_memory": False},
        settings=trainer or {},
        progress=Progress("verify", progress),
    )
    with tempfile.TemporaryDirectory(prefix="dpx-verify-") as folder:
        return _judge(Pair.of(trial, Path(folder)))


def _judge(pair: Pair) -> Verification:
    _require_a_finite_gradient(pair)
    is_repeatable = True
    if not pair.agrees():
        again = record(replace(pair.trial, devices=1, purpose="once more"), pair.leash)
        unrepeated = compare(pair.one, again, pair.tolerance)
        is_repeatable = all(each.kind in LOGS for each in faults(unrepeated))
        pair = replace(pair, ignored=frozenset(each.name for each in unrepeated if each.kind in (*LOGS, "attributes")))

    if pair.failure is not None:
        remedy = find_remedy(pair, Cause(pair.failure))
        return _report(
            pair,
            step=pair.many.steps,
            difference="the run fails",
            cause=pair.failure,
            fix=remedy.options and remedy.text,
            fix_options=remedy.options,
            gradient_distance=None,
        )
    if found := faults(pair.differences()):
        return _diagnose(pair, found, is_repeatable)

    data = check_data(pair.trial, pair.one, pair.leash)
    if data.complaint is not None:
        cause = causes.NOT_STOCKS_DATA
        return _report(pair, difference=data.complaint, differing=("samples",), cause=cause.text, fix=cause.advice)
    checked = coverage.checked(pair)
    unchecked = coverage.unchecked(pair)
    if data.error is None:
        checked += ("the data against stock Lightning's",)
    else:
        unchecked += (f"the data against stock Lightning's, which fails on one device ({data.error})",)
    return _report(pair, agrees=True, checked=checked, unchecked=unchecked)


def _require_a_finite_gradient(pair: Pair) -> None:
    """Runs of nothing but NaN would agree."""
    for seen in pair.one.of_kind("gradients").values():
        norms = [each.norm for each in seen.values.values() if isinstance(each, Sketch)]
        if norms and all(map(math.isfinite, norms)):
            return
    raise ConfigurationError(
        f"On one CPU device, none of the first {pair.one.steps} steps has a finite gradient, so there is nothing to "
        "compare. Check that training_step returns a finite loss, or pass more steps."
    )


def _diagnose(pair: Pair, found: list[Difference], is_repeatable: bool) -> Verification:
    first = found[0]
    verb = "differ" if first.kind.endswith("s") and first.kind != "loss" else "differs"
    findings: dict[str, Any] = {
        "step": first.step,
        "difference": f"the {first.kind} {verb}{coverage.where(pair, first)} ({first.detail})",
        "differing": tuple(dict.fromkeys(each.kind for each in found)),
    }
    if not is_repeatable:
        return _report(pair, **findings, cause=causes.UNREPEATABLE.text, fix=causes.UNREPEATABLE.advice)
    cause = explain(pair, first)
    remedy = find_remedy(pair, cause)
    text = cause.text + _attributes_that_differ(pair, first)
    return _report(pair, **findings, cause=text, fix=remedy.text, fix_options=remedy.options)


def _attributes_that_differ(pair: Pair, first: Difference) -> str:
    details: dict[str, str] = {}
    for each in pair.differences():
        if each.kind == "attributes" and each.moment.batch <= first.moment.batch:
            details.setdefault(each.name, each.detail)
    if not details or first.kind == "samples":
        return ""
    return f". By then the module's attributes differ ({'; '.join(list(details.values())[:_MOST_NAMED_ATTRIBUTES])})"


def _report(pair: Pair, **findings: Any) -> Verification:
    common: dict[str, Any] = {
        "agrees": False,
        "devices": pair.trial.devices,
        "steps": pair.one.steps,
        "precision": "float32" if pair.is_single else "float64",
        "gradient_distance": largest_gradient_distance(pair.one, pair.many),
        "view": pair.many.view,
        "view_reason": pair.many.view_reason,
        "evaluation_view": pair.many.evaluation_view,
        "trial": pair.trial,
    }
    return Verification(**(common | findings))
