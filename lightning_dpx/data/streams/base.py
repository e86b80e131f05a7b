"""What all streams share: telling from the first batch whether one is sharded, and going back to a saved place."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace

from lightning_dpx.data.bookmark import Bookmark
from lightning_dpx.data.lockstep import in_lockstep
from lightning_dpx.data.saved_place import LoaderRecord, SavedPlace
from lightning_dpx.data.sliced_loader import Context, Cursor, GlobalBatch, SlicedLoader, length_of
from lightning_dpx.data.streams.overlap import OverlapWatch
from lightning_dpx.data.streams.own_state import OwnState, is_stateful, own_state
from lightning_dpx.data.streams.reader import Item, Reader, peek
from lightning_dpx.data.streams.seeds import PassSeeds
from lightning_dpx.errors import say
from lightning_dpx.plan import Verdict
from lightning_dpx.seeding import derive_seed


class StreamLoader(SlicedLoader):
    """The base class of the sliced loaders of streams."""

    def __init__(self, loader: object, name: str, context: Context, *, is_divided: bool) -> None:
        """``is_divided`` says that the project has divided its batch size by the number of ranks."""
        super().__init__(loader, name, context)
        own_size = getattr(loader, "batch_size", None)
        self._own_size = own_size if isinstance(own_size, int) else None
        self._is_divided = is_divided
        self.length = length_of(loader)
        state = own_state(loader) if self.trains else OwnState()
        self.has_own_state = type(state) is not OwnState
        self._reader = Reader(self._open, state)
        self._seed = 0  # Of the pass under way.
        self._is_known_as_sharded = False  # From the start, and not by its first items.
        self._unseeded_epoch: int | None = None
        self._bookmark: Bookmark | None = None  # Where the next pass starts, after a resume.
        self._overlap: OverlapWatch | None = None

    @abstractmethod
    def _open(self, taken: Mapping[int, int]) -> Iterator[Item]:
        """Start the loader, whose workers have given ``taken`` items of this pass before."""

    def _seeds(self, seed: int) -> PassSeeds:
        """The seeds of a pass. Ranks and workers may shuffle alike and then split, so the stream's own is shared."""
        if self._unseeded_epoch is not None and self.epoch == self._unseeded_epoch:
            return PassSeeds(seed, None, None)
        rank = self.context.group.rank if self._is_known_as_sharded else 0
        keeps_own = self._is_known_as_sharded or self.has_own_state or is_stateful(self.dataset)
        return PassSeeds(seed, derive_seed(seed, "workers", rank), None if keeps_own else seed)

    def _start_pass(self) -> object:
        return iter(self.loader)

    def declare(self, verdict: Verdict, reason: str) -> None:
        """Set the verdict that is known before anything is read."""
        self._is_known_as_sharded = verdict == "sharded"
        self.decide(verdict, reason)

    def decide(self, verdict: Verdict, reason: str) -> None:
        self.verdict = verdict
        self.reason = reason
        if verdict != "sharded":
            return
        self.note_sharded(reason)
        ranks = self.context.group.size
        size = self._own_size
        self.global_batch_size = size and size * ranks
        if not self.trains or self._is_divided or self.context.options.batch_size_is == "per_device":
            return
        if size is None:
            growth = f"a step takes {ranks} batches where one device takes one. Divide its batch size by {ranks}"
        else:
            growth = (
                f"the global batch is {size * ranks} where one device has {size}. Give the loader "
                f"batch_size={max(1, size // ranks)}, which is {size} // trainer.world_size,"
            )
        self.context.notes.warn(
            f"growing {self.name}",
            f"The {self.name} stream is sharded by rank, so {growth} to keep the one-device batch. If its size is "
            'meant for each device, say so with batch_size_is="per_device".',
        )

    # Telling sharded streams from unsharded ones

    @property
    def _compares_rows(self) -> bool:
        return self.verdict == "undecided" or self._overlap is not None

    def _first_items_differ(self, first: Item | None) -> bool | None:
        """Whether the ranks' first items differ. None if no rank has one."""
        checksums = self.context.group.exchange(f"reading the {self.name} loader", first and first.row_checksums)
        return None if set(checksums) == {None} else len(set(checksums)) > 1

    def _probe(self, first: Item | None) -> None:
        if self.verdict != "undecided" or (differ := self._first_items_differ(first)) is None:
            return
        if differ:
            self.decide("sharded", "its first items differ between ranks")
            self._overlap = OverlapWatch(self.name, self.context.group, self.context.notes)
        else:
            self.decide("sliced", "every rank reads all of it")
        if self.context.group.rank == 0:
            say(f"dpx: the {self.name} loader is {self.verdict} ({self.reason})")
        self.compare_with_checkpoint()
        self.say_if_devices_idle()

    def _in_lockstep(self, items: Iterator[Item], start: Cursor) -> Iterator[GlobalBatch]:
        """The global batches of a sharded stream. Its first pass also shows whether the shards really differ."""
        if (overlap := self._overlap) is None:
            return in_lockstep(self, (self._global_batch(item, start) for item in items), start)

        def watched(item: Item) -> GlobalBatch:
            overlap.add(item.row_checksums)
            return self._global_batch(item, start)

        def after_batch(batches: int, is_last: bool) -> None:
            overlap.check(batches, is_last)
            if is_last:
                self._overlap = None

        return in_lockstep(self, map(watched, items), start, after_batch)

    def _unsharded(self, items: Iterator[Item], start: Cursor, *, deals: bool) -> Iterator[GlobalBatch]:
        """The global batches of a stream of which every rank reads all."""
        samples = start.samples or 0
        for number, item in enumerate(items, start.batches):
            samples += item.size
            cursor = Cursor(start.lap, number + 1, samples)
            if deals and not self.context.layout.is_dealt_here(number):
                yield GlobalBatch([], item.size, cursor, hash((item.size, item.checksum)), is_dealt=True)
            else:
                yield replace(self._global_batch(item, cursor), is_dealt=deals)

    @abstractmethod
    def _global_batch(self, item: Item, cursor: Cursor) -> GlobalBatch:
        """The global batch after which the stream stands at ``cursor``."""

    # Resuming

    def record(self) -> LoaderRecord:
        return replace(super().record(), workers=self.workers, unseeded_epoch=self._unseeded_epoch)

    def between_passes(self) -> Bookmark | None:
        return None if self._reader.latest is None else Bookmark(before_pass=self._reader.latest)

    def saved_bookmark(self) -> Bookmark | None:
        return self._bookmark

    def resume(self, saved: SavedPlace) -> None:
        group = self.context.group
        shards = saved.record.shards
        if self.verdict == "undecided" and shards == group.size:
            self.decide("sharded", "as at the checkpoint")
        super().resume(saved)
        self._unseeded_epoch = saved.record.unseeded_epoch
        rank = 0 if shards == 1 else group.rank
        if shards not in (1, group.size) or rank >= len(saved.bookmarks):
            return
        bookmark = self._bookmark = saved.bookmarks[rank]
        if bookmark is None:
            return
        if self.has_other_batch_size(saved.record):  # Other batches have other checksums.
            self._bookmark = replace(bookmark, checksum=None, next_checksum=None)
        if not saved.within_pass:
            self._reader.rewind(bookmark, self._start_pass)

    def _items_from(self, start: Cursor) -> Iterator[Item]:
        """The loader's batches from ``start`` on. The verdict is known when this returns."""
        self._seed = self.pass_seed(self.epoch, start.lap)
        bookmark = self._bookmark
        self._bookmark = None
        if not (start.batches or start.samples):
            first, items = peek(self._reader.begin())
            self._probe(first)
            return items

        sought = None if bookmark is None else self._reader.seek(bookmark)
        if sought is None and bookmark is not None:
            if bookmark.state is not None:
                say(f"dpx: the {self.name} loader's own state does not bring back its place, so it is read again")
            self._reader.rewind(bookmark, self._start_pass)
        first, items = peek(self._reader.begin() if sought is None else sought)
        self._probe(first)
        is_same_stream = True
        if sought is None:
            last, items = self._skip(items, start)
            expected = None if bookmark is None else bookmark.checksum
            is_same_stream = expected is None or (last is not None and last.checksum == expected)
        if not all(self.context.group.exchange(f"resuming the {self.name} loader", is_same_stream)):
            self.context.notes.warn(
                f"changed {self.name}",
                f"The {self.name} stream was read again up to batch {start.batches}, and gave other data than before "
                "the checkpoint. In this epoch some samples will come twice and others not at all. Seed its "
                "shuffling, or use a loader whose state_dict holds its whole place.",
            )
        return items

    def _skip(self, items: Iterator[Item], start: Cursor) -> tuple[Item | None, Iterator[Item]]:
        """The last item before ``start``, and the items from there on."""
        last = None
        for _ in range(start.batches):
            last = next(items, None)
        return last, items
