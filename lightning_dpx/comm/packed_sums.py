"""Named sums and maxima, which any number of ranks can merge in one vector of a fixed length."""

import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Column = tuple[Hashable, int, int]  # A key, and how many sums and maxima it has.
EXACT = 2**52  # A float64 holds any integer below this, such as a hash.


@dataclass(slots=True)
class Entry:
    """The sums and maxima under one key."""

    count: int  # How many were merged into this one.
    sums: Sequence[float]
    maxima: Sequence[float]  # Never NaN. A minimum travels as the maximum of the negated value.


class PackedSums:
    """Sums and maxima by key. A key has as many on every rank, and ranks need not have the same keys."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.extras: list[tuple[Hashable, Any]] = []  # What does not add up, by key. Every rank gets each of these.

    def add(self, key: Hashable, sums: Sequence[float] = (), maxima: Sequence[float] = (), count: int = 1) -> None:
        if (known := self.entries.get(key)) is not None:
            count += known.count
            sums = list(map(operator.add, known.sums, sums))
            maxima = list(map(max, known.maxima, maxima))
        self.entries[key] = Entry(count, sums, maxima)

    @classmethod
    def of_all(cls, of_ranks: Iterable["PackedSums"]) -> "PackedSums":
        total = cls()
        for packed in of_ranks:
            total.extras += packed.extras
            for key, entry in packed.entries.items():
                total.add(key, entry.sums, entry.maxima, entry.count)
        return total


class VectorLayout:
    """Where each key's numbers lie. All ranks add the same columns in the same order."""

    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[int, slice, slice]] = {}  # Of the count, the sums and the maxima.
        self._sums = 0
        self._maxima = 0

    def __len__(self) -> int:
        return len(self._places)

    def lacks(self, packed: PackedSums) -> list[Column]:
        new = ((key, entry) for key, entry in packed.entries.items() if key not in self._places)
        return [(key, len(entry.sums), len(entry.maxima)) for key, entry in new]

    def extend(self, columns: Iterable[Column]) -> None:
        for key, sums, maxima in columns:
            if key not in self._places:
                sums_end = self._sums + 1 + sums
                maxima_end = self._maxima + maxima
                self._places[key] = self._sums, slice(self._sums + 1, sums_end), slice(self._maxima, maxima_end)
                self._sums = sums_end
                self._maxima = maxima_end

    def pack(self, packed: PackedSums) -> tuple[list[float], list[float]]:
        sums = [0.0] * self._sums
        maxima = [-math.inf] * self._maxima
        for key, entry in packed.entries.items():
            of_count, of_sums, of_maxima = self._places[key]
            sums[of_count] = entry.count
            sums[of_sums] = entry.sums
            maxima[of_maxima] = entry.maxima
        return sums, maxima

    def unpack(self, sums: Vector, maxima: Vector) -> PackedSums:
        all_sums = sums[: self._sums].tolist()
        all_maxima = maxima[: self._maxima].tolist()
        packed = PackedSums()
        for key, (of_count, of_sums, of_maxima) in self._places.items():
            if count := int(all_sums[of_count]):
                packed.entries[key] = Entry(count, all_sums[of_sums], all_maxima[of_maxima])
        return packed
