"""Check that all ranks have the same data, which slicing needs."""

from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

from lightning_dpx.data.holdings import Holdings
from lightning_dpx.data.probing import are_close, probe, summaries
from lightning_dpx.data.sliced_loader import SlicedLoader, length_of
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.seeding import derive_seed

T = TypeVar("T")


def check_same_lengths(sliced: SlicedLoader) -> None:
    name = sliced.name
    mine = (sliced.samples, sliced.global_batch_size, length_of(sliced))
    by_kind = zip(*sliced.context.group.exchange(f"setting up the {name} loader", mine))
    for what, values in zip(("dataset's length", "batch size", "number of batches"), by_kind):
        if len(set(values)) > 1:
            raise ConfigurationError(
                f"The {name} {what} differs between ranks: {list(values)}. Slicing needs the same data on every rank. "
                "Build the same loader everywhere or, if you shard it yourself, pass "
                "Trainer(use_distributed_sampler=False)."
            )


def check_same_data(sliced: SlicedLoader) -> None:
    """Compare what the ranks' map-style datasets hold.

    That may differ without harm, as a folder's name can. So where it does, a few samples are loaded to decide.
    """
    group = sliced.context.group
    tag = f"setting up the {sliced.name} loader"
    if group.size == 1:
        return
    check_same_lengths(sliced)
    mine = summaries(Holdings(dataset=sliced.dataset))
    if not sliced.length or group.are_alike(tag, derive_seed(repr(mine))):
        return
    first = group.broadcast(tag, mine)
    differing = [path for path in {**first, **mine} if first.get(path) != mine.get(path)]
    probes = group.exchange(tag, probe(sliced.loader))
    loaded = [each for each in probes if each is not None]
    if len(loaded) == group.size and all(are_close(loaded[0].values, each.values) for each in loaded):
        return
    paths = next(filter(None, group.exchange(tag, differing[:3])), ["their attributes"])
    finding = (
        f"another subset on each rank, or holds other values: the ranks differ in {', '.join(paths)}. That follows "
        "from a random_split, a shuffle or a draw without a seed before the Trainer started, or from the order of a "
        "set or a folder. Validation samples would leak into training. Call seed_everything(...) first, sort the "
        "files, or build the dataset in setup(), which is seeded."
    )
    is_sure = len(loaded) == group.size and all(each.repeats for each in loaded)
    if is_sure or any(".indices" in path for path in paths):
        raise ConfigurationError(f"The {sliced.name} dataset is {finding}")
    sliced.context.notes.warn(f"content {sliced.name}", f"The {sliced.name} dataset may be {finding}")


def say_if_state_shapes_samples(sliced: SlicedLoader, batches: Iterator[T]) -> Iterator[T]:
    """Pass the batches on, and probe a dataset that loading the first one has changed. It exchanges nothing."""
    before = summaries(Holdings(dataset=sliced.dataset), with_transforms=False)
    for first in islice(batches, 1):
        has_changed = before != summaries(Holdings(dataset=sliced.dataset), with_transforms=False)
        if has_changed and (found := probe(sliced.loader)) and found.state_in_samples:
            sliced.context.notes.warn(
                f"own state {sliced.name}",
                f"The {sliced.name} dataset's samples depend on {found.state_in_samples[0]}, which loading changes. "
                "Each rank loads only its own rows, so this run depends on the device count. Derive the value from "
                "the index, or draw it from a generator.",
            )
        yield first
    yield from batches
