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
from lightning_dpx.view.arguments import leaves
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


def of_call(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], names: Names, of_operands: Sequence[int] | None = None
) -> int:
    """The origin of a call's results. ``of_operands`` are those of its tensors, if they have changed since."""
    if of_operands is None:
        of_operands = of_tensors([each for each in leaves((args, kwargs)) if isinstance(each, Tensor)], names)
    constant = _of_constants(func, args, kwargs)
    return hash((constant, *of_operands)) if _of_function(func) else constant + sum(of_operands)


def as_source(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], of_operands: Sequence[str]) -> str:
    """``of_call`` as an expression, for any tensors."""
    terms = [str(_of_constants(func, args, kwargs)), *of_operands]
    return f"hash(({', '.join(terms)},))" if _of_function(func) else " + ".join(terms)


def of_tensors(tensors: Sequence[Tensor], names: Names) -> list[int]:
    return [each.origin if type(each) is Sliced else names.get(id(each), 0) for each in tensors]


def _of_constants(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    code = _of_function(func)
    if code == 1:
        return code
    numbers = _numbers_in([*args, *(value for name, value in kwargs.items() if name != "device")])
    return hash((code, *numbers)) if code else sum(map(hash, numbers))


def _numbers_in(values: Sequence[Any]) -> list[Any]:
    numbers = []
    for value in values:
        kind = type(value)
        if kind is int or (kind is float and value == value):  # The hash of NaN is its address.
            numbers.append(value)
        elif kind is tuple or kind is list:
            numbers += _numbers_in(value)
        elif kind is slice:
            numbers += _numbers_in((value.start, value.stop))
        else:
            numbers.append(0)
    return numbers
