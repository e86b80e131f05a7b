"""Named sums and maxima, which any number of ranks can merge in one vector of a fixed length."""

import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
EXACT = 2**52  # A float64 holds any integer below this, such as a hash.


@dataclass(slots=True)
class Entry:
    """The sums and maxima under one key."""

    count: int  # How many were merged into this one.
    sums: Sequence[float]
    maxima: Sequence[float]  # Never NaN. A minimum travels as the maximum of the negated value.

    def merged(self, other: "Entry") -> "Entry":
        sums = list(map(operator.add, self.sums, other.sums))
        return Entry(self.count + other.count, sums, list(map(max, self.maxima, other.maxima)))


class PackedSums:
    """Sums and maxima by key. A key has as many on every rank, and ranks need not have the same keys."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.extras: list[object] = []  # What does not add up. These are gathered, so their cost grows with the ranks.

    def add(self, key: Hashable, sums: Sequence[float] = (), maxima: Sequence[float] = ()) -> None:
        self._merge(key, Entry(1, sums, maxima))

    def _merge(self, key: Hashable, entry: Entry) -> None:
        known = self.entries.get(key)
        self.entries[key] = entry if known is None else known.merged(entry)

    @classmethod
    def of_all(cls, of_ranks: Iterable["PackedSums"]) -> "PackedSums":
        total = cls()
        for packed in of_ranks:
            total.extras += packed.extras
            for key, entry in packed.entries.items():
                total._merge(key, entry)
        return total


class Column(NamedTuple):
    """A key, and the room that it needs."""

    key: Hashable
    sums: int
    maxima: int


class VectorLayout:
    """Where each key's numbers lie. All ranks add the same columns in the same order."""

    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[int, slice, slice]] = {}  # Of the count, the sums and the maxima.
        self._sums = 0
        self._maxima = 0

    def __len__(self) -> int:
        return len(self._places)

    @property
    def width(self) -> int:
        return max(self._sums, self._maxima)

    def lacks(self, packed: PackedSums) -> list[Column]:
        if packed.entries.keys() <= self._places.keys():
            return []
        new = ((key, entry) for key, entry in packed.entries.items() if key not in self._places)
        return [Column(key, len(entry.sums), len(entry.maxima)) for key, entry in new]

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
        packed.entries = {
            key: Entry(int(all_sums[of_count]), all_sums[of_sums], all_maxima[of_maxima])
            for key, (of_count, of_sums, of_maxima) in self._places.items()
            if all_sums[of_count]
        }
        return packed
