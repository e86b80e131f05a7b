"""A run on one device, and its match on several."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lightning_dpx.diagnostics.comparison import DOUBLE_TOLERANCE, SINGLE_TOLERANCE, Difference, compare, faults
from lightning_dpx.diagnostics.leash import Leash
from lightning_dpx.diagnostics.observations import Recording
from lightning_dpx.diagnostics.recording import record
from lightning_dpx.diagnostics.trial import Trial
from lightning_dpx.errors import ConfigurationError


@dataclass(frozen=True)
class Pair:
    trial: Trial
    one: Recording
    many: Recording
    leash: Leash  # For further runs that follow ``one``.
    ignored: frozenset[str] = frozenset()  # Logged values that not even one device repeats.

    @classmethod
    def of(cls, trial: Trial, folder: Path) -> Pair:
        """In float64 if the model allows, or else in float32."""
        one, leash = _lead(trial, folder)
        if one.error:
            single = replace(trial, precision="32-true")
            other, other_leash = _lead(single, folder)
            if not (other.error and one.is_ending and len(other.observations) <= len(one.observations)):
                trial, one, leash = single, other, other_leash
        if not one.steps or (one.error and not one.is_ending):
            raise ConfigurationError(f"The model does not train on one CPU device: {one.error or 'it takes no step'}")
        return cls(trial, one, record(trial, leash), leash)

    def with_options(self, purpose: str, changes: Mapping[str, object], *, probes: bool = False) -> Pair:
        """Both runs again, since an option may change the one-device run too."""
        trial = replace(self.trial.with_options(**changes), purpose=purpose)
        with tempfile.TemporaryDirectory(dir=self.leash.folder) as folder:
            one, leash = _lead(trial, Path(folder), probes=probes)
            many = one if one.error and not one.is_ending else record(trial, leash, probes=probes)
        return Pair(trial, one, many, leash, self.ignored)

    @property
    def is_single(self) -> bool:
        return self.trial.precision != "64-true" or self.one.single_precision

    @property
    def tolerance(self) -> float:
        return SINGLE_TOLERANCE if self.is_single else DOUBLE_TOLERANCE

    @property
    def failure(self) -> str | None:
        """Of the run on several devices, unless one device gets no further."""
        got_as_far = self.one.observations.keys() <= self.many.observations.keys()
        return None if self.one.error and got_as_far else self.many.error

    def differences(self) -> list[Difference]:
        return compare(self.one, self.many, self.tolerance, self.ignored)

    def agrees(self) -> bool:
        return self.failure is None and not faults(self.differences())


def _lead(trial: Trial, parent: Path, *, probes: bool = False) -> tuple[Recording, Leash]:
    folder = Path(tempfile.mkdtemp(dir=parent))
    return record(replace(trial, devices=1), Leash(folder, leads=True), probes=probes), Leash(folder, leads=False)
