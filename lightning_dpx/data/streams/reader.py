"""Read a stream's passes, keep a bookmark for each batch, and go back to one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from lightning_dpx.data.bookmark import Bookmark
from lightning_dpx.data.streams.own_state import OwnState


@dataclass
class Samples:
    """A batch that is not collated yet."""

    items: list[object]

    def pin_memory(self) -> "Samples":
        """Pin nothing: collating would copy the samples out of pinned memory again."""
        return self


class Item(NamedTuple):
    """One batch of the loader: either its samples, or this process's collated micro-batches of it."""

    size: int
    checksum: int
    samples: Samples | None = None
    micro_batches: list[object] | None = None
    row_checksums: tuple[int, ...] = ()  # Only while the ranks' streams are being compared.
    worker: int = 0
    taken: int = 1  # How many items of the worker's stream went into it.
    bookmark: Bookmark | None = None
    is_unsliced: bool = False  # Its one micro-batch has all rows.


def peek(items: Iterator[Item]) -> tuple[Item | None, Iterator[Item]]:
    """The first item, and all of them."""
    first = next(items, None)
    return first, items if first is None else chain([first], items)


class _Loaded(Enum):
    """What the state that a loader was last given points to."""

    NOTHING = auto()
    MID_PASS = auto()
    PASS_START = auto()


class Reader:
    """A reader of a stream's passes, which gives each batch a bookmark and can go back to one."""

    def __init__(self, open_pass: Callable[[Mapping[int, int]], Iterator[Item]], state: OwnState) -> None:
        """``open_pass`` starts the loader. It is told how many items each worker had given before."""
        self._open_pass = open_pass
        self._state = state
        self.latest: bytes | None = None  # The loader's state after whatever was last asked of it.
        self._loaded = _Loaded.NOTHING

    def rewind(self, bookmark: Bookmark, start_pass: Callable[[], object]) -> None:
        """Go to the start of the bookmark's pass."""
        if bookmark.before_pass is not None:
            self._state.rewind(bookmark.before_pass, start_pass)
            self.latest = bookmark.before_pass
            self._loaded = _Loaded.PASS_START

    def begin(self) -> Iterator[Item]:
        """A pass from its start."""
        loaded, self._loaded = self._loaded, _Loaded.NOTHING
        if loaded is _Loaded.MID_PASS:
            self._state.forget()
        items = self._marked(Bookmark(before_pass=self.latest))
        if loaded is _Loaded.PASS_START:
            first, items = peek(items)
            if first is None:  # The loader went on with the pass that was over.
                return self.begin()
        return items

    def seek(self, bookmark: Bookmark) -> Iterator[Item] | None:
        """The rest of the bookmark's pass, or None if the loader's own state cannot take it there.

        A state may leave something out, such as the contents of a shuffle buffer. The next batch then shows it.
        """
        if bookmark.state is None or not self._state.seeks:
            return None
        at_start = self.latest or self._state.take_for_undo()
        self._loaded = _Loaded.MID_PASS
        expected = bookmark.next_checksum
        # Loaders reject states in many ways. An error in the data itself comes again when the pass is read anew.
        with suppress(Exception):
            self._state.load(bookmark.state)
            first, items = peek(self._marked(bookmark))
            if expected is None or (first is not None and first.checksum == expected):
                return items
        self.latest = bookmark.before_pass
        self._state.forget()
        self._loaded = _Loaded.NOTHING
        if bookmark.before_pass is None and at_start is not None:
            self._state.load(at_start)
        return None

    def _marked(self, previous: Bookmark) -> Iterator[Item]:
        before_pass = previous.before_pass
        taken = dict(previous.taken)
        for item in self._open_pass(previous.taken):
            taken[item.worker] = taken.get(item.worker, 0) + item.taken
            earlier = self.latest
            self.latest = self._state.take()
            follows_stream = self._state.seeks and self.latest != earlier
            previous.next_checksum = item.checksum
            previous = Bookmark(before_pass, self.latest if follows_stream else None, dict(taken), item.checksum)
            yield item._replace(bookmark=previous)
        self.latest = self._state.take()
