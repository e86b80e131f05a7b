"""Say what a pair of runs has covered, and what it has not, so that "the same run" claims no more than was seen."""

import math
from collections.abc import Iterator

from lightning_dpx.adapter.namespace import find, namespace_of
from lightning_dpx.diagnostics.observations import LOGS, Kind, Recording
from lightning_dpx.diagnostics.pairs import Pair

_KINDS: tuple[Kind, ...] = ("samples", "loss", "gradients", "learning rate", "weights", "buffers", "logged values")


def _names(recording: Recording, *kinds: Kind) -> set[str]:
    """The names of the observed values, except the epoch's number, which Lightning logs by itself."""
    return {name for kind in kinds for values in recording.of_kind(kind).values() for name in values} - {"epoch"}


def checked(pair: Pair) -> Iterator[str]:
    one = pair.one
    yield from (kind for kind in _KINDS if _names(one, kind) - pair.ignored)
    if not one.error and all(own.reached >= own.end for name, own in one.passes.items() if name.startswith("train")):
        yield "the epoch's last batch"
    if _names(one, "validation values") - pair.ignored:
        validation = [own for name, own in one.passes.items() if name.startswith("val")]
        lengths = [own.length for own in validation]
        total = "" if None in lengths else f" of {sum(filter(None, lengths))}"
        yield f"validation values on {sum(len(own.batches) for own in validation)}{total} batches"


def unchecked(pair: Pair) -> Iterator[str]:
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
    numbers = [seen.values for moment, seen in one.observations.items() if moment.kind in ("loss", *LOGS)]
    if broken := {name for values in numbers for name, value in values.items() if not math.isfinite(value)}:
        yield f"{', '.join(sorted(broken))}, where not finite on one device either"
    if pair.fit.settings.get("callbacks"):
        yield "the Trainer's callbacks, which are left out because they may write files"
