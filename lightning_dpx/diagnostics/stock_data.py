"""Check the data of the one-device run against stock Lightning's, which shows a fault that all device counts share.

Shuffling and augmentation draw other numbers under the strategy, so batches need not be equal. A trait of the data
counts against the strategy only if no seed changes it there, and no seed gives it under stock Lightning.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from lightning_dpx.diagnostics.leash import Leash
from lightning_dpx.diagnostics.observations import Pass, Recording
from lightning_dpx.diagnostics.recording import record
from lightning_dpx.diagnostics.trial import STOCK, Trial

_SEEDS = 6  # A fair coin would blame the strategy once in 2,048 times.


class Trait(NamedTuple):
    value: Callable[[Pass, list[int]], object]  # From a pass, and the numbers of the batches to go by.
    complaint: str


def _rows(own: Pass, numbers: list[int]) -> list[int]:
    return [row for number in numbers for row in own.batches[number].rows]


def _samples_of_epoch(own: Pass, numbers: list[int]) -> list[int] | None:
    return sorted(_rows(own, numbers)) if len(numbers) == own.length else None


_LENGTH = Trait(
    lambda own, _: f"at least {own.reached}" if own.length is None else own.length,
    "has {ours} batches, and {theirs} under stock Lightning",
)
_TRAITS = (
    _LENGTH,
    Trait(
        lambda own, numbers: [len(own.batches[number].rows) for number in numbers],
        "gives batches of {ours} samples, and of {theirs} under stock Lightning",
    ),
    Trait(
        lambda own, numbers: len(set(_rows(own, numbers))),
        "gives {ours} different samples where stock Lightning gets {theirs}",
    ),
    Trait(_samples_of_epoch, "gives other samples in an epoch than under stock Lightning"),
    Trait(
        lambda own, numbers: [own.batches[number].checksum for number in numbers],
        "gives other batches than under stock Lightning",
    ),
)


class DataCheck(NamedTuple):
    complaint: str | None = None
    error: str | None = None  # Why there was nothing to compare with.


class _Suspicion(NamedTuple):
    loader: str
    numbers: list[int]
    trait: Trait

    def value_in(self, recording: Recording) -> object:
        own = recording.passes.get(self.loader)
        if own is None or not own.batches.keys() >= set(self.numbers):
            return None
        return self.trait.value(own, self.numbers)

    def tells_apart(self, one: Recording, stock: Recording) -> bool:
        ours = one.passes[self.loader]
        theirs = stock.passes[self.loader]
        if self.trait is _LENGTH and None in (ours.length, theirs.length):
            return any(own.reached > (other.length or math.inf) for own, other in ((ours, theirs), (theirs, ours)))
        values = self.value_in(one), self.value_in(stock)
        return None not in values and values[0] != values[1]


def check_data(trial: Trial, one: Recording, leash: Leash) -> DataCheck:
    trial = replace(trial, devices=1, purpose="to check the data")
    if trial.options.get("micro_batch_size") is not None:  # Each is collated alone, which stock has no match for.
        trial = trial.with_options(micro_batch_size=None)
        one = record(trial, leash)
    stock = record(replace(trial, strategy=STOCK), leash)
    if stock.error is not None and stock.error != one.error:
        return DataCheck(error=stock.error)

    suspicions = [
        _Suspicion(name, sorted(own.batches.keys() & stock.passes[name].batches.keys()), trait)
        for name, own in one.passes.items()
        if name in stock.passes
        for trait in _TRAITS
    ]
    suspicions = [each for each in suspicions if each.tells_apart(one, stock)]
    for strategy in (trial.strategy, STOCK):
        for offset in range(1, _SEEDS):
            if not suspicions:
                return DataCheck()
            seed = (trial.options["seed"] + offset) % 2**32
            again = record(trial.with_options(strategy=strategy, seed=seed), leash)
            must_match = strategy != STOCK
            suspicions = [each for each in suspicions if (each.value_in(again) == each.value_in(one)) == must_match]
    if not suspicions:
        return DataCheck()
    first = suspicions[0]
    complaint = first.trait.complaint.format(ours=first.value_in(one), theirs=first.value_in(stock))
    return DataCheck(f"the {first.loader} loader {complaint}")
