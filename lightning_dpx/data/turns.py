"""For the global view, a collator must see the unsliced batch. Ranks with workers take turns at it.

In a round, each rank loads and collates one global batch. Then they send each other their rows of them.
"""

import pickle
from collections.abc import Callable, Iterator
from itertools import accumulate, islice

from torch import Tensor

from lightning_dpx.data.cutting import map_leaves, row_dim, tensors_in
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
        messages = _messages(own, context.layout.slices(own.size))
    for batch, message in zip(batches, group.all_to_all(f"reading the {sliced.name} loader", messages)):
        if message == _UNSENDABLE:
            load_unsliced(batch)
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
        return [_UNSENDABLE] * len(sizes)
    dims = [row_dim(tensor, [loaded.size]) if loaded.size > 1 else None for tensor in tensors]

    def message(start: int, rows: int) -> bytes:
        own = (each if dim is None else each.narrow(dim, start, rows).clone() for each, dim in zip(tensors, dims))
        return pickle.dumps((map_leaves(whole, lambda _: next(own)), dims), protocol=pickle.HIGHEST_PROTOCOL)

    try:
        return list(map(message, accumulate(sizes, initial=0), sizes))
    except (pickle.PicklingError, TypeError, AttributeError):
        return [_UNSENDABLE] * len(sizes)
