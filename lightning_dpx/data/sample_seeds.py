"""Load each sample of a map-style dataset with generators that are seeded for it, and collate each batch likewise.

Seeding the global generators takes three times as long as a lookup in a tensor. So a large slice of a dataset that has
never used them is loaded without seeds, under a watch. If it has used them after all, it is loaded again with seeds,
and so are all later slices: one copy of a dataset loads at most one slice twice.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import Subset, TensorDataset

from lightning_dpx.data.draw_watch import watch_draws
from lightning_dpx.data.generators import HeldGenerators, set_worker_seed
from lightning_dpx.data.pooling import Pool
from lightning_dpx.seeding import derive_seed, seed_host

_FEWEST_WATCHED_ROWS = 32  # A smaller slice gains too little.


class SampleRequest(NamedTuple):
    """What a worker needs to load one micro-batch. It includes the seed, since workers can outlive an epoch."""

    indices: Any
    seed: int
    position: int  # Of the first sample in the epoch.
    pool: Pool | None = None  # Through which the ranks share the loading. Only without workers.

    def seed_of(self, row: int) -> int:
        return derive_seed(self.seed, self.position + row)


class Proxy:
    """A wrapper that passes attributes through, for ``worker_init_fn`` and loader subclasses that reach into it."""

    _wrapped: Any

    def __init__(self, wrapped: object, **own: object) -> None:
        vars(self).update(own, _wrapped=wrapped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_wrapped":
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._wrapped, name, value)

    def __len__(self) -> int:
        return len(self._wrapped)


def only_looks_up(dataset: object) -> bool:
    """Whether a dataset is one of the containers whose samples cost nothing, and take no draws."""
    return only_looks_up(dataset.dataset) if type(dataset) is Subset else type(dataset) in (TensorDataset, list)


class SeededDataset(Proxy):
    """A map-style dataset that is indexed by requests, and seeds the global generators and its own for each sample."""

    _fetch_all: Any
    _has_drawn: bool

    def __init__(self, dataset: object, fetch_all: Callable[[Any], object] | None = None) -> None:
        """``fetch_all`` loads a request's samples in one call, which gets one seed."""
        super().__init__(dataset, _fetch_all=fetch_all, _held=HeldGenerators("dataset", dataset), _has_drawn=False)

    def __getitem__(self, request: SampleRequest) -> object:
        vars(self).update(_latest=request)
        if self._fetch_all is not None:
            return self._held.run(partial(self._load_at_once, request))
        if only_looks_up(self._wrapped):
            seed_host(request.seed_of(0))  # For the collate function.
            return [self._wrapped[index] for index in request.indices]

        def load(window: slice) -> Any:
            return self._held.run(partial(self._load_rows, request, window))

        size = len(request.indices)
        return load(slice(0, size)) if request.pool is None else request.pool.samples(size, load)

    __getitems__ = __getitem__

    def _seed_generators(self, seed: int) -> None:
        seed_host(seed)
        set_worker_seed(seed)
        self._held.seed(seed)

    def _load_at_once(self, request: SampleRequest) -> object:
        self._seed_generators(request.seed_of(0))
        return self._fetch_all(request.indices)

    def _load_rows(self, request: SampleRequest, window: slice) -> list[object]:
        indices = request.indices[window]
        samples = []
        if len(indices) >= _FEWEST_WATCHED_ROWS and not (self._has_drawn or self._held.may_draw):
            # The last sample always gets its seed, since the collate function goes on drawing from there.
            samples = self._load_watched(indices[:-1], request.seed_of(window.start))
        for row, index in enumerate(indices[len(samples) :], window.start + len(samples)):
            self._seed_generators(request.seed_of(row))
            samples.append(self._wrapped[index])
        return samples

    def _load_watched(self, indices: Any, first_seed: int) -> list[object]:
        """All samples, or only the first. That one has its seed, so a dataset that always draws loads nothing twice."""
        dataset = self._wrapped
        first, has_drawn = watch_draws(first_seed, lambda: dataset[indices[0]])
        if not has_drawn:
            with suppress(Exception):  # Unless the missing seed is its cause, an error comes again with the seeds.
                others, has_drawn = watch_draws(first_seed, lambda: [dataset[index] for index in indices[1:]])
                if not has_drawn:
                    return [first, *others]
        vars(self).update(_has_drawn=True)
        return [first]


class SeededCollate(Proxy):
    """A collate function whose own generators are seeded for each batch of a ``SeededDataset``."""

    def __init__(self, collate: object, source: SeededDataset) -> None:
        super().__init__(collate, _held=HeldGenerators("collate_fn", collate), _source=source)

    def __call__(self, samples: object) -> object:
        request = self._source._latest
        unused = [samples]

        def collate() -> object:
            loaded = unused.pop() if unused else self._source[request]  # The first call may have changed them.
            self._held.seed(request.seed_of(0))
            return self._wrapped(loaded)

        return self._held.run(collate)
