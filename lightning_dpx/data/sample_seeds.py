"""Load each sample as if the global generators of torch, NumPy and Python had been seeded for it.

Seeding them takes three times as long as a lookup in a tensor. So a large slice of a dataset that has never used them
is loaded without seeds, under a watch. If it has used them after all, it is loaded again with seeds, and so are all
later slices: one copy of a dataset loads at most one slice twice.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_dpx.data.draw_watch import watch_draws
from lightning_dpx.seeding import derive_seed, derive_seeds, seed_host

_FEWEST_ROWS = 32  # A smaller slice gains too little.


def load_with_seeds(dataset: Any, indices: Any, seed: int, position: int, set_seed: Callable[[int], None]) -> list[Any]:
    """The samples at ``indices``, of which the first is number ``position`` in the epoch."""
    samples = []
    for index, own_seed in zip(indices, derive_seeds(seed, range(position, position + len(indices)))):
        set_seed(own_seed)
        samples.append(dataset[index])
    return samples


class SampleSeeder:
    """Gives what ``load_with_seeds`` gives, and spares a dataset that never draws its seeds."""

    def __init__(self) -> None:
        self._draws = False

    def load(self, dataset: Any, indices: Any, seed: int, position: int) -> list[object]:
        samples: list[object] = []
        if len(indices) >= _FEWEST_ROWS and not self._draws:
            # The last sample always gets its seed, since the collate function goes on drawing from there.
            samples = self._load_watched(dataset, indices[:-1], derive_seed(seed, position))
        done = len(samples)
        return samples + load_with_seeds(dataset, indices[done:], seed, position + done, seed_host)

    def _load_watched(self, dataset: Any, indices: Any, first_seed: int) -> list[object]:
        """All samples, or only the first. That one has its seed, so a dataset that always draws loads nothing twice."""
        with watch_draws(first_seed) as watch:
            samples = [dataset[indices[0]]]
        if not watch.saw_draw:
            with suppress(Exception):  # Unless the missing seed is its cause, an error comes again with the seeds.
                with watch_draws(first_seed) as watch:
                    others = [dataset[index] for index in indices[1:]]
                if not watch.saw_draw:
                    return samples + others
        self._draws = True
        return samples
