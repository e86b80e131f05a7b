"""``verify``: try a model on one device and on several, and say whether and why the runs differ."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_dpx.adapter.namespace import find, namespace_of
from lightning_dpx.diagnostics import causes
from lightning_dpx.diagnostics.comparison import Difference, Pair, compare, gradient_distance
from lightning_dpx.diagnostics.diagnosis import explain
from lightning_dpx.diagnostics.observations import LOGS, Kind, Moment, Recording
from lightning_dpx.diagnostics.progress import Progress
from lightning_dpx.diagnostics.recording import record
from lightning_dpx.diagnostics.remedies import find_remedy
from lightning_dpx.diagnostics.report import Verification
from lightning_dpx.diagnostics.short_fit import ShortFit
from lightning_dpx.diagnostics.stock_data import check_data
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.strategies.factory import make_strategy

_MOST_NAMED_ATTRIBUTES = 3
_KINDS: tuple[Kind, ...] = ("samples", "loss", "gradients", "learning rate", "weights", "buffers", "logged values")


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
        strategy: ``"dpx_ddp"``, ``"dpx_dp"`` or ``"dpx_fsdp"``.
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
            strategy=strategy if strategy in ("dpx_dp", "dpx_fsdp") else "dpx_ddp",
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
        dealt=pair.many.dealt,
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
    checked, unchecked = tuple(_checked(pair)), tuple(_unchecked(pair))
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


def _names(recording: Recording, *kinds: Kind) -> set[str]:
    """The names of the observed values, except the epoch's number, which Lightning logs by itself."""
    return {name for kind in kinds for values in recording.of_kind(kind).values() for name in values} - {"epoch"}


def _checked(pair: Pair) -> Iterator[str]:
    """What the runs have covered, so that "the same run" claims no more than was seen."""
    one = pair.one
    yield from (kind for kind in _KINDS if _names(one, kind) - pair.ignored)
    if not one.error and all(own.reached >= own.end for name, own in one.passes.items() if name.startswith("train")):
        yield "the epoch's last batch"
    if _names(one, "validation values") - pair.ignored:
        validation = [own for name, own in one.passes.items() if name.startswith("val")]
        lengths = [own.length for own in validation]
        total = "" if None in lengths else f" of {sum(filter(None, lengths))}"
        yield f"validation values on {sum(len(own.batches) for own in validation)}{total} batches"


def _unchecked(pair: Pair) -> Iterator[str]:
    one, model = pair.one, pair.fit.model
    for name, own in one.passes.items():
        if own.reached < own.end:
            yield f"the last batch of the {name} loader, which was not reached"
    is_overridden = find(namespace_of(model), "utilities.model_helpers.is_overridden")
    if one.error is not None:
        yield f"the end of the epoch and its validation, which fail on one device too ({one.error})"
    elif not one.of_kind("validation values") and is_overridden("validation_step", model):
        yield "validation, which did not run (it needs a loader, such as val_data, and an epoch that ends)"
    if clocks := pair.ignored & _names(one, *LOGS):
        yield f"{', '.join(sorted(clocks))}, which two runs on one device do not repeat either"
    numbers = [seen for moment, seen in one.observations.items() if moment.kind in ("loss", *LOGS)]
    if broken := {name for values in numbers for name, value in values.items() if not math.isfinite(value)}:
        yield f"{', '.join(sorted(broken))}, where not finite on one device either"
    if pair.fit.settings.get("callbacks"):
        yield "the Trainer's callbacks, which are left out because they may write files"
