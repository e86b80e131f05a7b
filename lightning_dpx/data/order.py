"""An epoch's global batches of indices, as a function of one seed."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_dpx.data.generators import GENERATORS, reseed
from lightning_dpx.data.sliced_loader import Cursor, length_of
from lightning_dpx.seeding import derive_seed, seed_host

T = TypeVar("T")

_TORCH_SAMPLERS = (BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)
# Indices are drawn in runs of a fixed length, so that the order does not depend on the batch size.
_DRAWS_PER_SEED = 256


def chunks(items: Iterable[T], size: int, *, drop_last: bool = False) -> Iterator[list[T]]:
    iterator = iter(items)
    while (chunk := list(islice(iterator, size))) and (len(chunk) == size or not drop_last):
        yield chunk


class Seeded(Generic[T]):
    """An iterator that seeds the global generators before each item, so that draws in between change nothing."""

    def __init__(
        self, items: Iterable[T], seed: int, *, first: int = 0, set_seed: Callable[[int], None] = seed_host
    ) -> None:
        self._set_seed = set_seed
        set_seed(derive_seed(seed, "iter"))
        self.source = iter(items)  # Only ever given to next(): iter() would reset a stream that returns itself.
        self.count = first
        self._seed = seed

    def __iter__(self) -> "Seeded[T]":
        return self

    def __next__(self) -> T:
        self._set_seed(derive_seed(self._seed, self.count))
        self.count += 1
        return next(self.source)


def _seeded_in_runs(sampler: Iterable[T], seed: int) -> Iterator[T]:
    """Iterate like ``Seeded``, with one seed for a run of items. A seed for each would cost more than they do."""
    seed_host(derive_seed(seed, "iter"))
    items = (item for item in sampler)  # Calls iter() once, now.
    for run in Seeded(chunks(items, _DRAWS_PER_SEED), seed):
        yield from run


def permutation(size: int, seed: int) -> torch.Tensor:
    dtype = torch.int32 if size < 2**31 else torch.int64
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed), dtype=dtype, device="cpu")


def is_index_list(index: object) -> bool:
    """Whether a sampler's item is a batch of indices. A tuple is one structured index."""
    return isinstance(index, list | range) or getattr(index, "ndim", 0) > 0


def sampler_parts(sampler: object) -> list[Any]:
    """A sampler, with the samplers and generators that it holds at any depth."""
    found: dict[int, Any] = {}
    todo = [sampler]
    while todo:
        part = todo.pop()
        if isinstance(part, list | tuple | dict):
            todo += islice(part.values() if isinstance(part, dict) else part, 64)  # Longer ones hold indices.
        elif id(part) not in found and not isinstance(part, Dataset | torch.Tensor | type):
            if isinstance(part, GENERATORS):
                found[id(part)] = part
            elif hasattr(part, "__iter__") and hasattr(part, "__dict__"):
                found[id(part)] = part
                todo += [value for name, value in vars(part).items() if name not in ("data_source", "dataset")]
    return list(found.values())


def _reseed_keeping_initial_seed(generator: Any, seed: int) -> None:
    """Seed a sampler's generator. One of torch's keeps the user's ``initial_seed``, which a later loader needs."""
    if not isinstance(generator, torch.Generator):
        reseed(generator, seed)
        return
    initial_seed = generator.get_state()[:8]
    generator.set_state(torch.cat([initial_seed, generator.manual_seed(seed).get_state()[8:]]))


class Order:
    """The batches that one device would get from a map-style loader.

    ``times`` makes each batch that many times as large, and ``batch_size`` gives it another size outright.
    """

    def __init__(
        self, loader: DataLoader, *, times: int = 1, batch_size: int | None = None, keep_last: bool = False
    ) -> None:
        self._source: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._times = times
        self._regular = type(self._source) is BatchSampler
        self._drop_last = type(self._source) is BatchSampler and self._source.drop_last and not keep_last
        own_size = getattr(self._source, "batch_size", None)
        self.batch_size = own_size * times if isinstance(own_size, int) else None
        if self._regular and batch_size:
            self.batch_size = batch_size
        self.parts = sampler_parts(self._source)

    @property
    def is_torch_only(self) -> bool:
        return all(type(part) in _TORCH_SAMPLERS or isinstance(part, GENERATORS) for part in self.parts)

    @property
    def may_keep_state(self) -> bool:
        """Whether an epoch's order might depend on the passes before it, as when a list is shuffled in place."""
        return not self.is_torch_only and not any(hasattr(part, "set_epoch") for part in self.parts)

    def length(self, start: Cursor | None = None) -> int | None:
        """The number of batches, in all or from ``start`` on."""
        start = start or Cursor()
        if not self._regular:
            batches = length_of(self._source)
            return None if batches is None else -(-batches // self._times) - start.batches
        samples = length_of(self._source.sampler)
        if samples is None:
            return None
        assert self.batch_size
        left = max(0, samples - self.samples_before(start))
        return left // self.batch_size if self._drop_last else -(-left // self.batch_size)

    def samples_before(self, cursor: Cursor) -> int:
        return cursor.batches * (self.batch_size or 0) if cursor.samples is None else cursor.samples

    def set_epoch(self, epoch: int) -> None:
        for part in self.parts:
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)

    def seed_private_generators(self, seed: int) -> None:
        for number, part in enumerate(self.parts):
            if isinstance(part, GENERATORS):
                _reseed_keeping_initial_seed(part, derive_seed(seed, "generator", number))

    def batches(self, seed: int, start: Cursor) -> Iterator[Any]:
        if self._regular:
            assert self.batch_size
            indices = self._indices(seed, self.samples_before(start))
            return chunks(indices, self.batch_size, drop_last=self._drop_last)
        batches: Iterator[Any] = Seeded(self._source, seed)
        if self._times > 1:
            batches = (list(chain.from_iterable(several)) for several in chunks(batches, self._times))
        return islice(batches, start.batches, None)

    def _indices(self, seed: int, start: int) -> Iterable[Any]:
        sampler = self._source.sampler
        if type(sampler) is SequentialSampler:
            return range(start, len(sampler))
        if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) <= len(sampler.data_source):
            # torch's sampler would turn the permutation into a Python list, at ten times the memory.
            order = permutation(len(sampler.data_source), seed)[start : len(sampler)]
            return chain.from_iterable(order[row : row + 4096].tolist() for row in range(0, len(order), 4096))
        return islice(_seeded_in_runs(sampler, seed), start, None)
