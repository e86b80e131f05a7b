"""Walk the arguments of a torch call: tensors and other values, in plain lists, tuples and dicts.

This runs for most operations, where pytree would take several times as long.
"""

from collections.abc import Callable
from typing import Any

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
