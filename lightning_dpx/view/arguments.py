"""Walk the arguments of a torch call: tensors and other values, in plain lists, tuples and dicts.

This runs for most operations, where pytree would take several times as long.
"""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch

_NESTED = (list, tuple, dict)


def leaves(values: Any) -> list[Any]:
    """List all values that are no list, tuple or dict, in order."""
    found = []
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, _NESTED):
            found += leaves(value)
        else:
            found.append(value)
    return found


def first_of(kind: type, values: Any) -> Any:
    """The first leaf of that class, or None."""
    for value in leaves(values):
        if type(value) is kind:
            return value
    return None


def mapped(values: Any, change: Callable[[Any], Any]) -> Any:
    """The same structure, with each leaf changed. A subclass, such as ``torch.Size``, counts as a leaf."""
    kind = type(values)
    if kind is dict:
        return {name: mapped(value, change) for name, value in values.items()}
    if kind not in _NESTED:
        return change(values)
    return kind([mapped(value, change) if type(value) in _NESTED else change(value) for value in values])


def by_position(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Move the tensors that a call gives by name to their places, as far as no other argument is in between.

    One of torch's built-in functions has no signature, but its operator has a schema.
    """
    args, kwargs = list(args), dict(kwargs)
    operator: Any = None if type(func) is FunctionType else getattr(torch.ops.aten, func.__name__, None)
    for overload in operator.overloads() if isinstance(operator, torch._ops.OpOverloadPacket) else ():
        for argument in getattr(operator, overload)._schema.arguments[len(args) :]:
            name = "input" if argument.name == "self" else argument.name
            if argument.kwarg_only or not isinstance(kwargs.get(name), torch.Tensor):
                break
            args.append(kwargs.pop(name))
    return args, kwargs
