"""Feeds of iterable datasets and of loaders that hand over finished batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_dpx.data.feed import Context, Cursor, Feed, Load, Piece, as_pieces, length_of
from lightning_dpx.data.fingerprint import content_checksum
from lightning_dpx.data.loader_copy import DatasetProxy, copy_loader, stop_workers
from lightning_dpx.data.lockstep import in_lockstep
from lightning_dpx.data.merging import count_rows
from lightning_dpx.data.order import chunks, seeded
from lightning_dpx.data.slicing import Layout
from lightning_dpx.plan import Verdict
from lightning_dpx.seeding import derive_seed, seed_host

# The slots of the tensor through which a feed talks to its workers, and the values of the second.
_SEED, _MODE = 0, 1
_HAND_OVER, _SLICE, _KEEP = 0, 1, 2


class _SeededStream(DatasetProxy, IterableDataset):
    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        return seeded(self._dataset, derive_seed(int(self._shared[_SEED]), worker.id if worker else 0))


class _Samples:
    """A batch that is not collated yet. It is no list, so that memory pinning passes it by."""

    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples


@dataclass
class _Cutter:
    """The ``collate_fn`` of the loader's copy: it collates this process's pieces, and no others."""

    collate: Callable[[list[Any]], Any]
    layout: Layout
    shared: torch.Tensor

    def __call__(self, samples: list[Any]) -> Any:
        mode = int(self.shared[_MODE])
        return _Samples(samples) if mode == _HAND_OVER else self.cut(samples, sharded=mode == _KEEP)

    def cut(self, samples: list[Any], *, sharded: bool) -> dict[str, Any]:
        checksum = content_checksum(samples[0])
        batches = []
        for span in chain.from_iterable(self.layout.spans(len(samples), sharded=sharded)):
            seed_host(derive_seed(int(self.shared[_SEED]), checksum, span.start))
            batches.append(self.collate(samples[span.window]))
        return {"size": len(samples), "checksum": checksum, "batches": batches}


class _ProbingFeed(Feed):
    """A feed that can tell from its first batch whether the project has sharded it."""

    def _probe(self, items: Iterator[Any]) -> Iterator[Any]:
        """Settle the verdict, and give back all of ``items``."""
        if self.verdict != "undecided":
            return items
        first = list(islice(items, 1))
        checksums = self.context.group.exchange(f"reading the {self.name} loader", content_checksum(first))
        if len(set(checksums)) > 1:
            self._decide("sharded", "its first items differ between ranks")
        else:
            self._decide("sliced", "all ranks read the whole stream")
        if self.context.group.rank == 0:
            print(f"dpx: the {self.name} loader is {self.verdict} ({self.reason})", flush=True)
        return chain(first, items)

    def _decide(self, verdict: Verdict, reason: str) -> None:
        self.verdict, self.reason = verdict, reason
        own_size = getattr(self.loader, "batch_size", None)
        if verdict == "sharded" and isinstance(own_size, int):
            self.global_batch = own_size * self.context.group.size


class StreamFeed(_ProbingFeed):
    """A DataLoader that batches an iterable dataset. Workers keep their number, which shapes the batches."""

    def __init__(
        self, loader: DataLoader, name: str, context: Context, verdict: Verdict, reason: str, global_batch: int
    ) -> None:
        super().__init__(loader, name, context)
        self.global_batch = global_batch
        self._decide(verdict, reason)
        self._regroups = verdict != "sharded" and global_batch != loader.batch_size
        self.length = length_of(loader)
        if self._regroups and self.samples is not None:
            self.length = self.samples // global_batch if loader.drop_last else -(-self.samples // global_batch)
        shared = torch.zeros(2, dtype=torch.int64, device="cpu")
        self._cutter = _Cutter(loader.collate_fn, context.layout, shared.share_memory_() if self.workers else shared)
        self._copy = copy_loader(
            loader,
            num_workers=self.workers,
            dataset=_SeededStream(loader.dataset, _shared=shared),
            collate_fn=self._cutter,
            pin_memory=self.pins_memory,
            drop_last=loader.drop_last and not self._regroups,
        )

    def close(self) -> None:
        stop_workers(self._copy)

    def read(self, start: Cursor) -> Iterator[Load]:
        self._cutter.shared[_SEED] = self.pass_seed(self.epoch, start.lap)
        self._instruct_workers()
        items = self._probe(iter(self._copy))
        self._instruct_workers()
        if self.verdict == "sharded":
            return in_lockstep(self, self._loads(islice(items, start.batches, None), start), start)
        if not self._regroups:
            return self._loads(islice(items, start.batches, None), start)
        assert self.global_batch
        done = start.batches * self.global_batch if start.samples is None else start.samples
        samples = islice(chain.from_iterable(item.samples for item in items), done, None)
        return self._loads(map(_Samples, chunks(samples, self.global_batch, drop_last=self.loader.drop_last)), start)

    def _instruct_workers(self) -> None:
        """Workers collate once it is known what to collate, unless this process has to regroup or recut samples."""
        hand_over = self.verdict == "undecided" or self._regroups or self.context.options.micro_batch_size == "auto"
        self._cutter.shared[_MODE] = _HAND_OVER if hand_over else _KEEP if self.verdict == "sharded" else _SLICE

    def _loads(self, items: Iterable[Any], start: Cursor) -> Iterator[Load]:
        layout, sharded = self.context.layout, self.verdict == "sharded"
        samples = start.samples or 0
        for done, item in enumerate(items, start.batches + 1):
            recut = None
            if isinstance(item, _Samples):
                recut = partial(self._recut, item.samples)
                item = self._cutter.cut(item.samples, sharded=sharded)
            size = item["size"]
            samples += size
            checksum = size if self.context.options.stream_is == "whole" else hash((size, item["checksum"]))
            pieces = as_pieces(layout.spans(size, sharded=sharded), item["batches"])
            yield Load(pieces, size, Cursor(start.lap, done, samples), checksum, None, recut, layout.micro_batch_size)

    def _recut(self, samples: list[Any]) -> list[list[Piece]]:
        sharded = self.verdict == "sharded"
        spans = self.context.layout.spans(len(samples), sharded=sharded)
        return as_pieces(spans, self._cutter.cut(samples, sharded=sharded)["batches"])


class OpaqueFeed(_ProbingFeed):
    """Any iterable of finished batches. These cannot be split, so they must be sharded or have one device."""

    def __init__(self, loader: Any, name: str, context: Context, verdict: Verdict, reason: str) -> None:
        super().__init__(loader, name, context)
        self.length = length_of(loader)
        own_size = getattr(loader, "batch_size", None)
        self.global_batch = own_size if isinstance(own_size, int) else None
        self._decide(verdict, reason)
        self._refuse_to_split()

    def _refuse_to_split(self) -> None:
        context = self.context
        if context.options.micro_batch_size or (self.verdict == "sliced" and context.layout.devices > 1):
            raise self.refusal("it hands over finished batches")

    def read(self, start: Cursor) -> Iterator[Load]:
        batches = self._probe(seeded(self.loader, self.pass_seed(self.epoch, start.lap)))
        self._refuse_to_split()
        loads = (_whole(batch) for batch in islice(batches, start.batches, None))
        return in_lockstep(self, loads, start)


def _whole(batch: Any) -> Load:
    rows = count_rows(batch) or 1
    return Load([[Piece(batch, 0, rows)]], rows)
