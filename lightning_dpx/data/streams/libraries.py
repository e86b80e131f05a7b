"""What has to be known about LitData, torchdata and Hugging Face datasets. None of them is imported."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader


def is_from(thing: object, package: str) -> bool:
    """Whether an object's class, or one of its bases, belongs to this package."""
    return any(cls.__module__.partition(".")[0] == package for cls in type(thing).__mro__)


def passes_batches_on(loader: DataLoader) -> bool:
    """Whether the loader's ``__iter__`` is known to yield whatever its ``collate_fn`` returns."""
    return type(loader).__iter__.__module__.partition(".")[0] in ("torch", "torchdata", "litdata")


def split_collate(collate: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """The user's ``collate_fn``, and a function that puts the loader's own wrapper around another one."""
    if type(collate).__name__ == "StreamingDataLoaderCollateFn":  # It carries LitData's counts of samples.
        return collate.collate_fn, type(collate)
    return collate, lambda inner: inner


def litdata_parts(dataset: object) -> list[Any]:
    """The ``StreamingDataset``s that a dataset is or combines."""
    if not is_from(dataset, "litdata"):
        return []
    if hasattr(dataset, "distributed_env"):
        return [dataset]
    return [part for inner in getattr(dataset, "_datasets", ()) for part in litdata_parts(inner)]


def litdata_shards(dataset: object) -> set[tuple[int, int]]:
    """The rank and world size that LitData found when the dataset was made."""
    return {(part.distributed_env.global_rank, part.distributed_env.world_size) for part in litdata_parts(dataset)}
