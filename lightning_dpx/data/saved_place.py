"""A training loader's place in a checkpoint, and what it means if the loader has changed since."""

from dataclasses import dataclass

from lightning_dpx.data.bookmark import Bookmark
from lightning_dpx.errors import ConfigurationError, Notes


@dataclass(frozen=True)
class LoaderRecord:
    """A checkpoint's description of a training loader, to tell whether it has changed. None: not known."""

    samples: int | None
    global_batch: int | None
    shards: int | None = None  # 1 for data that the strategy slices.
    workers: int | None = None  # Of a stream, whose batches they shape.
    seed: int | None = None  # Of the loader's own generators, where that shapes its order.
    unseeded_epoch: int | None = None  # Of a stream: one that an earlier format began without seeding its workers.


@dataclass(frozen=True)
class SavedPlace:
    """One training loader's description and place, as read from a checkpoint."""

    record: LoaderRecord
    bookmarks: list[Bookmark | None]  # By rank.
    devices: int | None
    within_pass: bool


def compare(name: str, saved: SavedPlace, now: LoaderRecord, devices: int, can_reshard: bool, notes: Notes) -> None:
    """Warn of what keeps this from being the saved run, and refuse what would skip data."""
    then = saved.record
    if not can_reshard:
        _compare_shards(name, saved, now, devices, notes)
    if then.samples != now.samples and now.shards == 1 and then.shards in (1, None):
        notes.warn(
            f"resumed {name} length",
            f"The {name} dataset had {then.samples} samples at the checkpoint and has {now.samples} now. Its order "
            "changes with its length, so this is not the run that was saved.",
        )
    if then.global_batch != now.global_batch:
        notes.warn(
            f"resumed {name} batch",
            f"The {name} global batch was {then.global_batch} at the checkpoint and is {now.global_batch} now. "
            "Training goes on from the same place in the data, but this is not the run that was saved.",
        )
    if saved.within_pass and then.workers is not None and max(1, then.workers) != max(1, now.workers or 0):
        notes.warn(
            f"resumed {name} workers",
            f"The {name} stream had {then.workers} workers at the checkpoint and has {now.workers} now. They shape "
            f"its batches, so this epoch may repeat and skip samples. Give the loader num_workers={then.workers}.",
        )


def _compare_shards(name: str, saved: SavedPlace, now: LoaderRecord, devices: int, notes: Notes) -> None:
    then = saved.record
    if then.shards is None:  # Format 1 does not say whether the data was sharded.
        if saved.within_pass and now.shards != 1 and saved.devices != devices:
            notes.warn(
                f"resumed {name} shards",
                f"The {name} data is sharded by rank. It was saved in mid-epoch on {saved.devices} devices and goes on "
                f"with {devices}, so this epoch repeats and skips samples. Resume on {saved.devices} to avoid that.",
            )
    elif then.shards != now.shards and saved.within_pass:
        raise ConfigurationError(
            f"The {name} data is sharded by rank, and the checkpoint was saved in mid-epoch with {then.shards} shards. "
            f"This run has {now.shards}, so it would repeat some samples and skip others. Finish the epoch with "
            f"{then.shards} ranks, or resume from a checkpoint at the end of an epoch."
        )
    elif then.shards != now.shards and any(saved.bookmarks):
        notes.warn(
            f"resumed {name} shards",
            f"The {name} loader's own state was saved for {then.shards} shards, and does not fit the {now.shards} of "
            "this run. A stream that moves on from epoch to epoch does not go on from its place.",
        )
