"""A tensor's origin is a hash of the batch's fields, the weights and the operations that it was computed from.

Ranks need not compute in one order: each process has a hash seed of its own, and so a loop over a set of strings runs
in another. The ranks therefore match their sums and gathers by origin, and not by position. No hash seed enters it.
"""

import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from lightning_dpx.comm.rank import Rank
from lightning_dpx.view.sliced import Sliced

Names = Mapping[int, int]  # The origins of parameters and buffers, by their `id`.

_ADDITIONS = ("add", "add_", "__add__", "__radd__", "__iadd__")  # Their order does not count.
_TRANSFERS = ("to", "cuda")  # Each rank names its own device.
_known: WeakKeyDictionary[Rank, tuple[Names, list[Tensor]]] = WeakKeyDictionary()


def of_text(text: str) -> int:
    return zlib.crc32(text.encode())


def of_weights(rank: Rank) -> Names:
    if rank not in _known:
        named = [] if rank.module is None else [*rank.module.named_parameters(), *rank.module.named_buffers()]
        # The tensors are kept, so that no other gets one's `id`.
        _known[rank] = {id(each): of_text(name) for name, each in named}, [each for _, each in named]
    return _known[rank][0]


def of_layer(layer: nn.Module, names: Names | None) -> int:
    """The origin of a replicated tensor that is cut for this layer."""
    return 0 if names is None else sum(names.get(id(each), 0) for each in layer._parameters.values())


@cache
def _of_function(func: Any) -> int:
    name = getattr(func, "__name__", "")
    return 0 if name in _ADDITIONS else 1 if name in _TRANSFERS else of_text(name)


def of_call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], names: Names) -> int:
    code = _of_function(func)
    if kwargs:
        args = [*args, *(value for name, value in kwargs.items() if name != "device")]
    origins = _of_values(args[:1] if code == 1 else args, names)
    return hash((code, *origins)) if code else sum(map(hash, origins))


def _of_values(values: Sequence[Any], names: Names) -> list[Any]:
    origins = []
    for value in values:
        kind = type(value)
        if kind is Sliced:
            origins.append(value.origin)
        elif kind is int or (kind is float and value == value):  # The hash of NaN is its address.
            origins.append(value)
        elif kind is tuple or kind is list:
            origins += _of_values(value, names)
        elif kind is slice:
            origins += _of_values((value.start, value.stop), names)
        else:
            origins.append(names.get(id(value), 0))
    return origins
