"""Say what a pair of runs has covered, and what it has not, so that "the same run" claims no more than was seen."""

import math

from lightning_dpx.adapter.namespace import find, namespace_of
from lightning_dpx.diagnostics.comparison import Difference
from lightning_dpx.diagnostics.observations import LOGS, Kind, Moment, Recording, Sketch
from lightning_dpx.diagnostics.pairs import Pair

_KINDS: tuple[Kind, ...] = ("samples", "loss", "gradients", "learning rate", "weights", "buffers", "logged values")


def _names(recording: Recording, kind: Kind) -> set[str]:
    """The logger gets the epoch's number from Lightning itself."""
    return {name for seen in recording.of_kind(kind).values() for name in seen.values} - {"epoch"}


def checked(pair: Pair) -> tuple[str, ...]:
    one = pair.one
    found: list[str] = [kind for kind in _KINDS if _names(one, kind) - pair.ignored]
    training = [own for name, own in one.passes.items() if name.startswith("train")]
    if one.error is None and not any(own.misses_last for own in training):
        found.append("the epoch's last batch")
    if _names(one, "validation values") - pair.ignored:
        validation = [own for name, own in one.passes.items() if name.startswith("val")]
        count = sum(len(own.batches) for own in validation)
        lengths = [own.length for own in validation]
        total = "" if None in lengths else f" of {sum(filter(None, lengths))}"
        found.append(f"validation values on {count}{total} batches")
    return tuple(found)


def unchecked(pair: Pair) -> tuple[str, ...]:
    one = pair.one
    found = [
        f"the last batch of the {name} loader, which was not reached"
        for name, own in one.passes.items()
        if own.misses_last
    ]
    if one.error is not None:
        found.append(f"the end of the epoch and its validation, which fail on one device too ({one.error})")
    elif not one.of_kind("validation values") and _can_validate(pair.trial.model):
        found.append("validation, which did not run (it needs a loader, such as val_data, and an epoch that ends)")
    if clocks := sorted(pair.ignored & {name for kind in LOGS for name in _names(one, kind)}):
        found.append(f"{', '.join(clocks)}, which two runs on one device do not repeat either")
    if broken := _not_finite(one):
        found.append(f"{', '.join(broken)}, where not finite on one device either")
    if pair.trial.settings.get("callbacks"):
        found.append("the Trainer's callbacks, which are left out because they may write files")
    return tuple(found)


def _can_validate(model: object) -> bool:
    return find(namespace_of(model), "utilities.model_helpers.is_overridden")("validation_step", model)


def _not_finite(recording: Recording) -> list[str]:
    return sorted(
        {
            name
            for kind in ("loss", *LOGS)
            for seen in recording.of_kind(kind).values()
            for name, value in seen.values.items()
            if not isinstance(value, Sketch) and not math.isfinite(value)
        }
    )


def where(pair: Pair, difference: Difference) -> str:
    """Words for a difference that first shows in a batch shorter than the first."""
    batches = pair.one.of_kind("samples")
    own = batches.get(Moment(difference.moment.batch, "samples", 0))
    if own is None or difference.kind not in ("loss", "gradients"):
        return ""
    size = own.values["size"]
    first_size = next(iter(batches.values())).values["size"]
    assert not isinstance(size, Sketch) and not isinstance(first_size, Sketch)
    return f" in a short batch of {size}" if size < first_size else ""
