"""Keep ranks in step over data that the project has sharded itself."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count

from lightning_dpx.data.sliced_loader import Cursor, GlobalBatch, MicroBatch, SlicedLoader


def agree_on_length(sliced: SlicedLoader) -> None:
    """Give a sliced loader whose length may differ by rank the length at which ``in_lockstep`` ends."""
    by_rank = sliced.context.group.exchange(f"setting up the {sliced.name} loader", sliced.length)
    lengths = [length for length in by_rank if length is not None]
    if len(lengths) < len(by_rank):
        sliced.length = None
        return
    sliced.length = min(lengths) if sliced.trains else max(lengths)
    if sliced.trains and len(set(lengths)) > 1:
        _say_shortest(sliced, lengths.index(sliced.length), sliced.length)


def in_lockstep(
    sliced: SlicedLoader,
    own_batches: Iterator[GlobalBatch],
    start: Cursor,
    after_batch: Callable[[int, bool], None] = lambda *_: None,
) -> Iterator[GlobalBatch]:
    """Join the ranks' own batches into global ones.

    Training ends with the shortest shard. Evaluation goes on to the longest, with stand-ins on ranks that ran out.
    All ranks call ``after_batch`` with the number of batches read, and whether the pass is over.
    """
    group = sliced.context.group
    what = f"reading the {sliced.name} loader"
    samples = start.samples or 0
    last = None
    for done in count(start.batches):
        batch = next(own_batches, None)
        sizes = group.exchange(what, batch.size if batch else 0)
        is_over = not (all(sizes) if sliced.trains else any(sizes))
        after_batch(done + 1, is_over or done + 1 == sliced.length)
        if not any(sizes):
            return
        last = batch.micro_batches[0][0].batch if batch else last
        if not all(sizes):
            if sliced.trains:
                _say_shortest(sliced, sizes.index(0), done)
                return
            if done == start.batches:  # A rank with no data at all borrows a batch to stand in with.
                lender = sizes.index(max(sizes))
                lent = group.exchange(what, last if group.rank == lender else None)[lender]
                last = last if batch else lent
        offset = sum(sizes[: group.rank])
        size = sum(sizes)
        samples += size
        cursor = Cursor(start.lap, done + 1, samples)
        idle = tuple(rank for rank, own in enumerate(sizes) if not own)
        if batch is None:
            yield GlobalBatch([[MicroBatch(last, size, 0)]], size, cursor, idle_ranks=idle)
        else:
            yield replace(_shifted(batch, offset), size=size, cursor=cursor, checksum=0, idle_ranks=idle)


def _shifted(batch: GlobalBatch, offset: int) -> GlobalBatch:
    """A rank's own batch as the rows of the global one from ``offset`` on."""

    def shift(micro_batches: list[list[MicroBatch]]) -> list[list[MicroBatch]]:
        return [[each._replace(start=each.start + offset) for each in micro_batches[0]]]

    recut = batch.recut
    return replace(batch, micro_batches=shift(batch.micro_batches), recut=recut and (lambda: shift(recut())))


def _say_shortest(sliced: SlicedLoader, rank: int, batches: int) -> None:
    sliced.context.notes.warn(
        f"shortest {sliced.name}",
        f"The {sliced.name} loader's shards are uneven: rank {rank} ran out after {batches} batches, so all ranks stop "
        "there together and the rest of the longer shards is not trained on. Give the ranks equal shards, or give "
        "every rank the whole data and let the strategy slice it.",
    )
