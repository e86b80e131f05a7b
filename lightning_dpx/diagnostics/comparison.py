"""Find where two recordings differ by more than rounding."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dpx.diagnostics.observations import LOGS, Kind, Moment, Recording, Sketch, Value

# Relative. Faults show as 1e-3 and far more, and one step's rounding stays well below these.
DOUBLE_TOLERANCE = 1e-7
SINGLE_TOLERANCE = 2e-4
_LOG_TOLERANCE = 1e-5  # Metrics are often computed in float32, whatever the model's precision.


class Difference(NamedTuple):
    moment: Moment
    step: int
    name: str
    detail: str

    @property
    def kind(self) -> Kind:
        return self.moment.kind


def compare(one: Recording, other: Recording, tolerance: float, ignored: Collection[str] = ()) -> list[Difference]:
    """In the order of the run. ``ignored`` names logged values and attributes."""
    moments = list(one.observations)
    if one.error is None:
        moments += [moment for moment in other.observations if moment not in one.observations]
    found = []
    for moment in sorted(moments, key=lambda moment: moment.batch):
        ours = one.observations.get(moment)
        theirs = other.observations.get(moment)
        present = ours or theirs
        assert present is not None
        gaps = _gaps(moment.kind, ours.values if ours else {}, theirs.values if theirs else {}, tolerance)
        may_ignore = moment.kind in (*LOGS, "attributes")
        found += [Difference(moment, present.step, *gap) for gap in gaps if not (may_ignore and gap[0] in ignored)]
    return found


def faults(differences: list[Difference]) -> list[Difference]:
    return [each for each in differences if each.kind != "attributes"]


def largest_gradient_distance(one: Recording, other: Recording) -> float:
    ours = one.of_kind("gradients")
    theirs = other.of_kind("gradients")
    distances = [_gradient_distance(ours[at].values, theirs[at].values) for at in ours.keys() & theirs.keys()]
    return max(distances, default=0.0)


def _gaps(
    kind: Kind, ours: Mapping[str, Value], theirs: Mapping[str, Value], tolerance: float
) -> Iterator[tuple[str, str]]:
    """The name of each value that differs, and how it does."""
    if kind == "samples":
        yield from _sample_gaps(ours, theirs)
        return
    if kind == "gradients":
        if (distance := _gradient_distance(ours, theirs)) > tolerance:
            yield "", f"they are {distance:.2g} of their size apart"
        return
    for name in {**ours, **theirs}:
        if name not in ours or name not in theirs:
            yield name, f"{name} is there only on {'one device' if name in ours else 'several devices'}"
        elif (detail := _gap(kind, name, ours[name], theirs[name], tolerance)) is not None:
            yield name, detail


def _sample_gaps(ours: Mapping[str, Value], theirs: Mapping[str, Value]) -> Iterator[tuple[str, str]]:
    if not (ours and theirs):
        yield "batches", f"only the run on {'one device' if ours else 'several devices'} has this batch"
    elif ours["size"] != theirs["size"]:
        yield "size", f"a global batch of {ours['size']} became {theirs['size']}"
    elif ours["indices"] != theirs["indices"]:
        yield "indices", "the batches hold other samples"


def _gap(kind: Kind, name: str, ours: Value, theirs: Value, tolerance: float) -> str | None:
    if isinstance(ours, Sketch) and isinstance(theirs, Sketch):
        gap = _sketch_gap(ours, theirs)
        # A tensor that should be zero holds only rounding, so it is measured against entries of 1e-3.
        size = _finite_norm(ours) + 1e-3 * math.sqrt(len(ours.bins))
        return f"{name} is {gap:.2g} away" if gap > (0 if ours.is_exact else tolerance * size) else None
    assert not isinstance(ours, Sketch) and not isinstance(theirs, Sketch)
    floor = 0 if kind == "learning rate" else tolerance * 1e-3
    if kind in LOGS:
        tolerance = max(tolerance, _LOG_TOLERANCE)
        floor = tolerance * 1e-2
    if math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=floor) or (math.isnan(ours) and math.isnan(theirs)):
        return None
    subject = "" if kind == "loss" else f"{name}: "
    return f"{subject}{ours:.9g} became {theirs:.9g}"


def _finite(bins: Tensor) -> Tensor:
    return bins.nan_to_num(0, 0, 0)


def _finite_norm(sketch: Sketch) -> float:
    return sketch.norm if math.isfinite(sketch.norm) else float(_finite(sketch.bins).norm())


def _sketch_gap(ours: Sketch, theirs: Sketch) -> float:
    if not torch.equal(ours.bins.isfinite(), theirs.bins.isfinite()):  # As for other shapes.
        return math.inf
    return max(
        float((_finite(ours.bins) - _finite(theirs.bins)).norm()), abs(_finite_norm(ours) - _finite_norm(theirs))
    )


def _gradient_distance(ours: Mapping[str, Value], theirs: Mapping[str, Value]) -> float:
    """Relative to the size of the whole gradient. A gradient that is missing counts as zero."""
    gaps = []
    sizes = []
    for name, either in {**ours, **theirs}.items():
        assert isinstance(either, Sketch)
        zero = Sketch(torch.zeros_like(either.bins), 0.0, is_exact=False)
        own = ours.get(name, zero)
        other = theirs.get(name, zero)
        assert isinstance(own, Sketch) and isinstance(other, Sketch)
        gaps.append(_sketch_gap(own, other))
        sizes.append(_finite_norm(own))
    return math.hypot(*gaps) / (math.hypot(*sizes) or 1)
