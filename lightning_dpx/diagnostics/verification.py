"""``verify``: try a model on one device and on several, and say whether and why the runs differ."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_dpx.adapter.namespace import namespace_of
from lightning_dpx.diagnostics import causes, coverage
from lightning_dpx.diagnostics.comparison import Difference, compare, gradient_distance
from lightning_dpx.diagnostics.diagnosis import explain
from lightning_dpx.diagnostics.observations import LOGS, Moment
from lightning_dpx.diagnostics.pairs import Pair
from lightning_dpx.diagnostics.progress import Progress
from lightning_dpx.diagnostics.recording import record
from lightning_dpx.diagnostics.remedies import find_remedy
from lightning_dpx.diagnostics.report import Verification
from lightning_dpx.diagnostics.short_fit import ShortFit
from lightning_dpx.diagnostics.stock_data import check_data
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
    with tempfile.TemporaryDirectory(prefix="dpx-verify-") as folder:
        fit = ShortFit(
            model=model,
            data=data,
            val_data=val_data,
            strategy="dpx_dp" if strategy == "dpx_dp" else "dpx_ddp",
            devices=devices,
            steps=steps,
            options={**options, "seed": seed, "num_workers": workers, "pin_memory": False},
            settings=trainer or {},
            progress=Progress("verify", progress),
            folder=Path(folder),
        )
        return _judge(Pair.of(fit))


def _judge(pair: Pair) -> Verification:
    is_repeatable = True
    if not pair.agrees():
        unrepeated = compare(pair.one, record(replace(pair.fit, devices=1, purpose="once more")), pair.tolerance)
        ignorable = [each for each in unrepeated if each.kind in (*LOGS, "attributes")]
        is_repeatable = ignorable == unrepeated
        pair = replace(pair, ignored=frozenset(each.name for each in ignorable))

    ours, theirs = (run.of_kind("gradients") for run in (pair.one, pair.many))
    report = Verification(
        agrees=False,
        devices=pair.fit.devices,
        steps=pair.one.steps,
        precision=pair.precision,
        gradient_distance=max((gradient_distance(ours[at], theirs[at]) for at in ours if at in theirs), default=0.0),
        view=pair.many.view,
        view_reason=pair.many.view_reason,
        evaluation_view=pair.many.evaluation_view,
        fit=pair.fit,
    )
    if pair.failure is not None:
        fix, options = find_remedy(pair, None)
        report = replace(report, step=pair.many.steps, difference="the run fails", gradient_distance=None)
        return replace(report, cause=pair.failure, fix=fix if options else None, fix_options=options)

    if faults := pair.faults():
        first = faults[0]
        differing = tuple(dict.fromkeys(each.kind for each in faults))
        report = replace(report, step=first.step, difference=_describe(pair, first), differing=differing)
        if not is_repeatable:
            return replace(report, cause=causes.UNREPEATABLE.text, fix=causes.UNREPEATABLE.advice)
        cause = explain(pair, first)
        fix, options = find_remedy(pair, cause.advice)
        return replace(report, cause=cause.text + _attributes_that_differ(pair, first), fix=fix, fix_options=options)

    complaint, stock_error = check_data(pair.fit, pair.one)
    if complaint is not None:
        cause = causes.NOT_STOCKS_DATA
        return replace(report, difference=complaint, differing=("samples",), cause=cause.text, fix=cause.advice)
    checked, unchecked = tuple(coverage.checked(pair)), tuple(coverage.unchecked(pair))
    if stock_error is None:
        checked += ("the data against stock Lightning's",)
    else:
        unchecked += (f"the data against stock Lightning's, which fails on one device ({stock_error})",)
    return replace(report, agrees=True, checked=checked, unchecked=unchecked)


def _describe(pair: Pair, first: Difference) -> str:
    """The difference in words, which also say if it first shows in a batch that is shorter than the first."""
    verb = "differs" if first.kind in ("loss", "learning rate") else "differ"
    sizes = {moment: values["size"] for moment, values in pair.one.of_kind("samples").items()}
    size = sizes.get(Moment(first.moment.batch, "samples", 0))
    is_short = first.kind in ("loss", "gradients") and size is not None and size < next(iter(sizes.values()))
    where = f" in a short batch of {size}" if is_short else ""
    return f"the {first.kind} {verb}{where} ({first.detail})"


def _attributes_that_differ(pair: Pair, first: Difference) -> str:
    details: dict[str, str] = {}
    for each in pair.differences():
        if each.kind == "attributes" and each.moment.batch <= first.moment.batch:
            details.setdefault(each.name, each.detail)
    if not details or first.kind == "samples":
        return ""
    return f". By then the module's attributes differ ({'; '.join(list(details.values())[:_MOST_NAMED_ATTRIBUTES])})"
