"""Seed a stream's generators for a pass.

Those of its transforms are seeded for each item. Those that the stream holds itself may decide its order, and workers
or ranks may rely on shuffling alike before they split it. So they are seeded once a pass, and alike everywhere.
"""

from typing import Any, NamedTuple

from lightning_dpx.data.generators import HeldGenerators, set_worker_seed, state_checksum
from lightning_dpx.data.order import Seeded
from lightning_dpx.seeding import derive_seed, seed_host


class PassSeeds(NamedTuple):
    """The seeds of one pass over a stream. None leaves those generators as they are."""

    items: int  # For the global generators.
    workers: int | None  # For ``get_worker_info().seed``, and for the generators of transforms.
    stream: int | None  # For the stream's own generators.


class StreamSeeder:
    """The seeder of one stream's generators, in this process or in a worker."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self._held = HeldGenerators("stream", stream)
        self._inherited: dict[str, int] | None = None
        self._of_worker: set[str] = set()  # Paths of the generators that worker_init_fn has made or seeded.

    def before_workers_start(self) -> None:
        self._inherited = self._states()

    def _states(self) -> dict[str, int]:
        self._held.refresh()
        return {held.path: state_checksum(held.value) for held in self._held.found}

    def items(self, seeds: PassSeeds, item_seed: int, worker: int, first: int = 0) -> Seeded[Any]:
        if seeds.workers is None:
            return Seeded(self.stream, item_seed, first=first)
        set_worker_seed(seeds.workers + worker)  # A worker may outlive its pass.
        if self._inherited is not None:
            self._of_worker = {path for path, state in self._states().items() if state != self._inherited.get(path)}
            self._inherited = None
        self._held.refresh()
        if seeds.stream is not None:
            for held in self._held.found:
                self._held.seed(derive_seed(seeds.stream, worker if held.path in self._of_worker else 0), [held])
        calls = 0

        def set_seed(seed: int) -> None:
            nonlocal calls
            calls += 1
            if calls <= 3:  # Until after the first item, which may have made a transform.
                self._held.refresh()
            seed_host(seed)
            if of_transforms := [held for held in self._held.found if held.in_transform]:
                self._held.seed(derive_seed(seed, str(seeds.workers)), of_transforms)

        return Seeded(self.stream, item_seed, first=first, set_seed=set_seed)
