"""A recorded run on one device, and its match on several."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lightning_dpx.diagnostics.comparison import Difference, compare
from lightning_dpx.diagnostics.observations import LOGS, Recording
from lightning_dpx.diagnostics.recording import record
from lightning_dpx.diagnostics.short_fit import ShortFit
from lightning_dpx.errors import ConfigurationError

# Relative. Faults show as 1e-3 and far more, and one step's rounding stays well below these.
_TOLERANCES = {"float64": 1e-7, "float32": 2e-4}


@dataclass(frozen=True)
class Pair:
    """The recordings of one short fit on one device and on several."""

    fit: ShortFit
    one: Recording
    many: Recording
    ignored: frozenset[str] = frozenset()  # Logged values and attributes that not even one device repeats.

    @classmethod
    def of(cls, fit: ShortFit) -> Pair:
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

    def with_options(self, purpose: str, changes: Mapping[str, object], *, probes: bool = False) -> Pair:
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
