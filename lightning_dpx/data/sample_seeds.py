"""Load each sample as if the three global generators had been seeded for it, at less than that costs.

torch's generator is cheap to seed, and always is. NumPy's and Python's take three times as long as a lookup in a
tensor. So a dataset that is that quick, and has left both alone for many samples, is read without seeding them. They
are checked after every sample instead. A sample that has used them after all is loaded again with its seed, and all
later ones get theirs: so one copy of a dataset loads at most one sample twice.
"""

import math
import random
import statistics
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from lightning_dpx.seeding import derive_seeds, seed_host

_FEWEST_ROWS = 32  # A smaller request gains too little.
_FIRST_TRIAL = 1024  # Samples. It finds a dataset that draws for one in a hundred, but for a chance of 1 in 30,000.
_LATER_TRIAL = 16  # At the start of each pass, since augmentation is often switched on between epochs.
# A dataset whose samples take longer than their seeds keeps them. That includes one that saves a generator's state and
# puts it back, which no check could see: reading the state alone takes longer.
_MOST_COST = 1.0

_Place = tuple[Any, int]  # A sample's index, and its seed.


class SampleSeeder:
    """What one process has learned about one dataset. That decides the speed of loading, and never the samples."""

    def __init__(self) -> None:
        self.cost = math.inf  # Of a typical sample, as a multiple of seeding it, once that is known.
        self._draws = False  # From NumPy's generator or Python's.
        self._pass_seed: int | None = None
        self._trial_left = _FIRST_TRIAL
        self._costs: list[float] = []  # Of the first trial's samples.

    def load(self, dataset: Any, indices: Any, seed: int, position: int) -> list[object]:
        rows = len(indices)
        places = zip(indices, derive_seeds(seed, range(position, position + rows)))
        if seed != self._pass_seed:
            self._pass_seed = seed
            self._trial_left = max(self._trial_left, _LATER_TRIAL)

        samples: list[object] = []
        if rows >= _FEWEST_ROWS:
            # Not the last sample, after which the collate function goes on drawing.
            while self._trial_left and len(samples) < rows - 1:
                samples.append(self._load_on_trial(dataset, *next(places)))
            if self.cost <= _MOST_COST and not self._draws:
                samples += self._load_checked(dataset, places, rows - 1 - len(samples))

        for index, own_seed in places:
            seed_host(own_seed)
            samples.append(dataset[index])
        return samples

    def _load_on_trial(self, dataset: Any, index: object, seed: int) -> object:
        """Load with the seed, and see whether that was needed."""
        began = time.perf_counter()
        seed_host(seed)
        seeded = time.perf_counter()
        sample = dataset[index]
        loaded = time.perf_counter()

        following = _next_numbers()
        seed_host(seed)
        self._draws |= following != _next_numbers()
        self._trial_left -= 1
        if len(self._costs) < _FIRST_TRIAL:
            self._costs.append((loaded - seeded) / max(seeded - began, 1e-9))
            if len(self._costs) == _FIRST_TRIAL:
                self.cost = statistics.median(self._costs)
        return sample

    def _load_checked(self, dataset: Any, places: Iterator[_Place], count: int) -> list[object]:
        """Load so many samples, or up to the first that uses NumPy's generator or Python's.

        Reading a generator's state is slower than seeding it. So one number is drawn from each after every sample:
        any other draw, or a new seed, puts them out of step with the numbers that are known to come.
        """
        samples = []
        seed_torch = torch.default_generator.manual_seed
        for expected, (index, seed) in zip(_coming_numbers(count), islice(places, count)):
            seed_torch(seed)
            try:
                sample = dataset[index]
            except Exception:
                if _next_numbers() == expected:
                    raise
            else:
                if _next_numbers() == expected:
                    samples.append(sample)
                    continue
            self._draws = True
            seed_host(seed)
            samples.append(dataset[index])
            break
        return samples


def _next_numbers() -> tuple[float, float]:
    return np.random.random(), random.random()


def _coming_numbers(count: int) -> Iterator[tuple[float, float]]:
    """Seed the generators, and tell what so many calls of ``_next_numbers`` will give."""
    seed = 0x647078  # Not one that a dataset would set for itself, as it might its index.
    seed_host(seed)
    of_numpy = np.random.random(count).tolist()
    of_python = [random.random() for _ in range(count)]
    seed_host(seed)
    return zip(of_numpy, of_python)
