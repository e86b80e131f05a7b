"""For the global view, a collator must see the unsliced batch. Ranks with workers take turns at it.

In a round, each rank loads and collates one global batch. Then they send each other their rows of them.
"""

import pickle
from collections.abc import Callable, Iterator
from itertools import islice

from torch import Tensor

from lightning_dpx.data.cutting import cut_dims, map_leaves, tensors_in
from lightning_dpx.data.pooling import MOST_BYTES
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, SlicedLoader

_UNSENDABLE = b"unsendable"


def in_turns(
    sliced: SlicedLoader, batches: Iterator[GlobalBatch], load_unsliced: Callable[[GlobalBatch], None]
) -> Iterator[GlobalBatch]:
    """``batches`` have no micro-batches where it is another rank's turn."""
    context = sliced.context
    while waiting := list(islice(batches, context.group.size if context.view.is_global else 1)):
        if context.view.is_global and any(batch.form == "cut" for batch in waiting):
            _share(sliced, waiting, load_unsliced)
        while waiting:
            yield waiting.pop(0)


def _share(sliced: SlicedLoader, batches: list[GlobalBatch], load_unsliced: Callable[[GlobalBatch], None]) -> None:
    context = sliced.context
    group = context.group
    messages = [b""] * group.size
    if group.rank < len(batches) and (own := batches[group.rank]).form == "cut":
        messages = _messages(own, group.size)
    for batch, message in zip(batches, group.all_to_all(f"reading the {sliced.name} loader", messages)):
        if message == _UNSENDABLE:
            load_unsliced(batch)
        elif message:
            rows, batch.cuts = pickle.loads(message)
            if sliced.pins_memory:
                rows = map_leaves(rows, Tensor.pin_memory)
            batch.micro_batches = [[MicroBatch(rows, 0, batch.size)]]


def _messages(loaded: GlobalBatch, ranks: int) -> list[bytes]:
    """For each rank, the batch with only its rows of the tensors that have rows, and how each was cut."""
    unsliced = loaded.micro_batches[0][0].batch
    tensors = tensors_in(unsliced)
    if sum(tensor.numel() * tensor.element_size() for tensor in tensors) > MOST_BYTES:
        return [_UNSENDABLE] * ranks
    # A batch with fewer rows than there are ranks may be dealt to any of them.
    dims = cut_dims(unsliced, tensors, [loaded.size]) if loaded.size >= ranks else [None] * len(tensors)
    cuts = [None if dim is None else (dim, each.shape[dim]) for each, dim in zip(tensors, dims)]
    pieces = [None if dim is None else each.tensor_split(ranks, dim) for each, dim in zip(tensors, dims)]

    def message(rank: int) -> bytes:
        own = (each if by_rank is None else by_rank[rank].clone() for each, by_rank in zip(tensors, pieces))
        return pickle.dumps((map_leaves(unsliced, lambda _: next(own)), cuts), protocol=pickle.HIGHEST_PROTOCOL)

    try:
        return list(map(message, range(ranks)))
    except (pickle.PicklingError, TypeError, AttributeError):
        return [_UNSENDABLE] * ranks
