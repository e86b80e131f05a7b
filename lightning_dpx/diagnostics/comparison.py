"""Record a run on one device and its match on several, and find where they differ by more than rounding."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from lightning_dpx.diagnostics.observations import LOGS, Kind, Moment, Recording, Sketch
from lightning_dpx.diagnostics.recording import record
from lightning_dpx.diagnostics.short_fit import ShortFit
from lightning_dpx.errors import ConfigurationError

# Relative. Faults show as 1e-3 and far more, and one step's rounding stays well below these.
_TOLERANCES = {"float64": 1e-7, "float32": 2e-4}
_LOG_TOLERANCE = 1e-5  # Metrics are often computed in float32, whatever the model's precision.


class Difference(NamedTuple):
    """One value that differs between two runs."""

    moment: Moment
    kind: Kind
    step: int
    name: str
    detail: str


@dataclass(frozen=True)
class Pair:
    """The recordings of one short fit on one device and on several."""

    fit: ShortFit
    one: Recording
    many: Recording
    ignored: frozenset[str] = frozenset()  # Logged values and attributes that not even one device repeats.

    @classmethod
    def of(cls, fit: ShortFit) -> "Pair":
        """Record both runs: in float64 if the model allows, or else in float32."""
        one = record(replace(fit, devices=1))
        if one.error:
            single = replace(fit, precision="32-true")
            other = record(replace(single, devices=1))
            if not (other.error and one.is_ending and len(other.observations) <= len(one.observations)):
                fit, one = single, other
        if not one.steps or (one.error and not one.is_ending):
            raise ConfigurationError(f"The model does not train on one CPU device: {one.error or 'it takes no step'}")
        gradients = one.of_kind("gradients").values()
        if not any(own and all(each.is_finite.all() for each in own.values()) for own in gradients):
            raise ConfigurationError(  # Runs of nothing but NaN would agree.
                f"On one CPU device, none of the first {one.steps} steps has a finite gradient, so there is nothing to "
                "compare. Check that training_step returns a finite loss, or pass more steps."
            )
        return cls(fit, one, record(fit))

    def with_options(self, purpose: str, changes: Mapping[str, object], *, probes: bool = False) -> "Pair":
        """Record both runs again, since an option may change the one-device run too."""
        with tempfile.TemporaryDirectory(prefix="dpx-") as folder:
            fit = replace(self.fit.with_options(**changes), purpose=purpose, folder=Path(folder))
            one = record(replace(fit, devices=1), probes=probes)
            many = one if one.error and not one.is_ending else record(fit, probes=probes)
        return Pair(fit, one, many, self.ignored)

    @property
    def precision(self) -> str:
        return "float32" if self.fit.precision != "64-true" or self.one.single_precision else "float64"

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.precision]

    @property
    def failure(self) -> str | None:
        """The error of the run on several devices, unless one device gets no further."""
        got_as_far = self.one.observations.keys() <= self.many.observations.keys()
        return None if self.one.error and got_as_far else self.many.error

    def differences(self) -> list[Difference]:
        found = compare(self.one, self.many, self.tolerance)
        return [each for each in found if not (each.kind in (*LOGS, "attributes") and each.name in self.ignored)]

    def faults(self) -> list[Difference]:
        """The differences that make it another run."""
        return [each for each in self.differences() if each.kind != "attributes"]

    def agrees(self) -> bool:
        return self.failure is None and not self.faults()


def compare(one: Recording, other: Recording, tolerance: float) -> list[Difference]:
    """All differences, in the order of the run."""
    observations = one.observations if one.error else one.observations | other.observations
    step_at = other.step_at | one.step_at
    found = []
    for moment in sorted(observations, key=lambda moment: moment.batch):
        gaps = _gaps(moment.kind, one.observations.get(moment, {}), other.observations.get(moment, {}), tolerance)
        found += [Difference(moment, moment.kind, step_at[moment], *gap) for gap in gaps]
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
