"""Find where two recordings differ by more than rounding."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lightning_dpx.diagnostics.observations import LOGS, Kind, Moment, Recording, Sketch

_LOG_TOLERANCE = 1e-5  # Metrics are often computed in float32, whatever the model's precision.


class Difference(NamedTuple):
    """One value that differs between two runs."""

    moment: Moment
    kind: Kind
    step: int
    name: str
    detail: str


def compare(one: Recording, other: Recording, tolerance: float) -> list[Difference]:
    """All differences, in the order of the run."""
    observations = one.observations if one.error else one.observations | other.observations
    found = []
    for moment in sorted(observations, key=lambda moment: moment.batch):
        ours, theirs = (run.observations[moment].values if moment in run.observations else {} for run in (one, other))
        gaps = _gaps(moment.kind, ours, theirs, tolerance)
        step = one.observations.get(moment, observations[moment]).step
        found += [Difference(moment, moment.kind, step, *gap) for gap in gaps]
    return found


def gradient_distance(ours: Mapping[str, Sketch], theirs: Mapping[str, Sketch]) -> float:
    """The distance between two gradients, relative to the size of the first."""
    gaps = [sketch.distance(theirs.get(name)) for name, sketch in ours.items()]
    gaps += [sketch.distance(None) for name, sketch in theirs.items() if name not in ours]
    return math.hypot(*gaps) / (math.hypot(*(sketch.norm for sketch in ours.values())) or 1)


def _gaps(
    kind: Kind, ours: Mapping[str, Any], theirs: Mapping[str, Any], tolerance: float
) -> Iterator[tuple[str, str]]:
    """The name of each value that differs, and how it does."""
    if kind == "gradients":
        if (distance := gradient_distance(ours, theirs)) > tolerance:
            yield "", f"they are {distance:.2g} of their size apart"
    elif kind != "samples":
        for name in {**ours, **theirs}:
            if name not in ours or name not in theirs:
                yield name, f"{name} is there only on {'one device' if name in ours else 'several devices'}"
            elif (detail := _gap(kind, name, ours[name], theirs[name], tolerance)) is not None:
                yield name, detail
    elif not (ours and theirs):
        yield "batches", f"only the run on {'one device' if ours else 'several devices'} has this batch"
    elif ours["size"] != theirs["size"]:
        yield "size", f"a global batch of {ours['size']} became {theirs['size']}"
    elif ours["indices"] != theirs["indices"]:
        yield "indices", "the batches hold other samples"


def _gap(kind: Kind, name: str, ours: Any, theirs: Any, tolerance: float) -> str | None:
    if isinstance(ours, Sketch):
        gap = ours.distance(theirs)
        # A tensor that should be zero holds only rounding, so it is measured against entries of 1e-3.
        size = ours.norm + 1e-3 * math.sqrt(len(ours.bins))
        return f"{name} is {gap:.2g} away" if gap > (0 if ours.is_exact else tolerance * size) else None
    floor = 0 if kind == "learning rate" else tolerance * 1e-3
    if kind in LOGS:
        tolerance = max(tolerance, _LOG_TOLERANCE)
        floor = tolerance * 1e-2
    if math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=floor) or (math.isnan(ours) and math.isnan(theirs)):
        return None
    subject = "" if kind == "loss" else f"{name}: "
    return f"{subject}{ours:.9g} became {theirs:.9g}"
