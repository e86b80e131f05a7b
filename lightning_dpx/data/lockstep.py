"""Keep ranks in step over data that the project has sharded itself."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count

from lightning_dpx.data.feed import Cursor, Feed, Load, Piece


def agree_on_length(feed: Feed) -> None:
    """Give a feed whose length may differ by rank the length at which ``in_lockstep`` ends."""
    lengths = feed.context.group.exchange(f"setting up the {feed.name} loader", feed.length)
    if None in lengths:
        feed.length = None
        return
    feed.length = min(lengths) if feed.trains else max(lengths)
    if feed.trains and len(set(lengths)) > 1:
        _say_shortest(feed, lengths.index(feed.length), feed.length)


def in_lockstep(
    feed: Feed, loads: Iterator[Load], start: Cursor, after_batch: Callable[[int, bool], None] = lambda *_: None
) -> Iterator[Load]:
    """Join the ranks' own batches into global ones.

    Training ends with the shortest shard. Evaluation goes on to the longest, with stand-ins on ranks that ran out.
    All ranks call ``after_batch`` with the number of batches read, and whether the pass is over.
    """
    group = feed.context.group
    what = f"reading the {feed.name} loader"
    samples, last = start.samples or 0, None
    for done in count(start.batches):
        load = next(loads, None)
        sizes = group.exchange(what, load.size if load else 0)
        is_over = not (all(sizes) if feed.trains else any(sizes))
        after_batch(done + 1, is_over or done + 1 == feed.length)
        if not any(sizes):
            return
        last = load.pieces[0][0].batch if load else last
        if not all(sizes):
            if feed.trains:
                _say_shortest(feed, sizes.index(0), done)
                return
            if done == start.batches:  # A rank with no data at all borrows a batch to stand in with.
                lender = sizes.index(max(sizes))
                lent = group.exchange(what, last if group.rank == lender else None)[lender]
                last = last if load else lent
        offset, size = sum(sizes[: group.rank]), sum(sizes)
        samples += size
        cursor = Cursor(start.lap, done + 1, samples)
        idle = tuple(rank for rank, own in enumerate(sizes) if not own)
        if load is None:
            yield Load([[Piece(last, size, 0)]], size, cursor, idle_ranks=idle)
        else:
            recut = load.recut and partial(_recut, load.recut, offset)
            pieces = _shifted(load.pieces, offset)
            yield replace(load, pieces=pieces, size=size, cursor=cursor, checksum=0, recut=recut, idle_ranks=idle)


def _shifted(pieces: list[list[Piece]], offset: int) -> list[list[Piece]]:
    return [[piece._replace(start=piece.start + offset) for piece in pieces[0]]]


def _recut(recut: Callable[[], list[list[Piece]]], offset: int) -> list[list[Piece]]:
    return _shifted(recut(), offset)


def _say_shortest(feed: Feed, rank: int, batches: int) -> None:
    feed.context.notes.warn(
        f"shortest {feed.name}",
        f"The {feed.name} loader's shards are uneven: rank {rank} ran out after {batches} batches, so all ranks stop "
        "there together and the rest of the longer shards is not trained on. Give the ranks equal shards, or give "
        "every rank the whole data and let the strategy slice it.",
    )
