"""For the global view, a collator must see the whole batch. Ranks take turns at it, so each sample is loaded once.

In a round, each rank loads and collates one global batch. Then they send each other their rows of them.
"""

import pickle
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from lightning_dpx.data.cutting import map_leaves, row_dim, tensors_in
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, SlicedLoader

MOST_BYTES = 2**30  # Of a global batch's tensors. A rank holds a few copies of it.
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_TOO_LARGE = b"too large"
_UNPICKLABLE = b"unpicklable"


def has_own_generator(collate: object) -> bool:
    """Such a collator must see every batch, to draw what it does on one device."""
    held = dict(getattr(collate, "__dict__", {})) | dict(getattr(getattr(collate, "__self__", None), "__dict__", {}))
    values = [*held.values(), *(cell.cell_contents for cell in getattr(collate, "__closure__", None) or ())]
    if isinstance(collate, partial):
        values += [*collate.args, *collate.keywords.values()]
    return held.get("seed") is not None or any(isinstance(value, _GENERATORS) for value in values)


def in_turns(
    sliced: SlicedLoader, batches: Iterator[GlobalBatch], load_whole: Callable[[GlobalBatch], None]
) -> Iterator[GlobalBatch]:
    """``batches`` have no micro-batches where it is another rank's turn."""
    context = sliced.context
    while waiting := list(islice(batches, context.group.size if context.view.is_global else 1)):
        if context.view.is_global and any(batch.form == "cut" for batch in waiting):
            _share(sliced, waiting, load_whole)
        while waiting:
            yield waiting.pop(0)


def _share(sliced: SlicedLoader, batches: list[GlobalBatch], load_whole: Callable[[GlobalBatch], None]) -> None:
    context = sliced.context
    group = context.group
    messages = [b""] * group.size
    if group.rank < len(batches) and (own := batches[group.rank]).form == "cut":
        messages = _messages(own, context.layout.slices(own.size))
    for batch, message in zip(batches, group.all_to_all(f"reading the {sliced.name} loader", messages)):
        if message == _TOO_LARGE and context.view.may_change:
            reason = f"a batch of the {sliced.name} loader has more than {MOST_BYTES >> 20} MiB"
            context.view.take_slices(reason)
            context.notes.warn(
                "large batch",
                f"Each slice is collated on its own from here on, because {reason}. Dropout, and collation that looks "
                "across samples, then depend on the device count. Use a smaller batch with accumulate_grad_batches.",
            )
        elif message in (_TOO_LARGE, _UNPICKLABLE):
            load_whole(batch)
        elif message:
            rows, batch.cut_dims = pickle.loads(message)
            if sliced.pins_memory:
                rows = map_leaves(rows, Tensor.pin_memory)
            batch.micro_batches = [[MicroBatch(rows, 0, batch.size)]]


def _messages(loaded: GlobalBatch, sizes: tuple[int, ...]) -> list[bytes]:
    """For each rank, the batch with only its rows of the tensors that have rows, and along which dimensions."""
    whole = loaded.micro_batches[0][0].batch
    tensors = tensors_in(whole)
    if sum(tensor.numel() * tensor.element_size() for tensor in tensors) > MOST_BYTES:
        return [_TOO_LARGE] * len(sizes)
    dims = [row_dim(tensor, [loaded.size]) if loaded.size > 1 else None for tensor in tensors]

    def message(start: int, rows: int) -> bytes:
        own = (each if dim is None else each.narrow(dim, start, rows).clone() for each, dim in zip(tensors, dims))
        return pickle.dumps((map_leaves(whole, lambda _: next(own)), dims), protocol=pickle.HIGHEST_PROTOCOL)

    try:
        return list(map(message, accumulate(sizes, initial=0), sizes))
    except (pickle.PicklingError, TypeError, AttributeError):
        return [_UNPICKLABLE] * len(sizes)
