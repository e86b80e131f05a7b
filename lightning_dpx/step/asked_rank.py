"""An integer that tells whether the code which has read a rank only compares it with 0."""

import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "divmod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
)
_CONVERSIONS = ("neg", "abs", "int", "float", "hash", "repr", "format")
_LAST_RANK = 2**31


class AskedRank(int):
    """A rank as the user's step gets it.

    Code in C, such as a list's index, can use it unseen. So one that was never compared counts as used otherwise.
    """

    is_compared = False
    is_used = False

    @property
    def only_tells_the_first(self) -> bool:
        """Whether the code has learnt no more than if this is rank 0. Once it knows that, the number adds nothing."""
        return self.is_compared and not (self.is_used and int.__bool__(self))

    def __bool__(self) -> bool:
        self.is_compared = True
        return int.__bool__(self)

    def __reduce__(self) -> tuple[object, ...]:
        return int, (int(self),)

    def _compare(self, compare: Callable[[int, Any], Any], other: Any) -> Any:
        if type(other) is int and other <= 1 and compare(1, other) == compare(_LAST_RANK, other):
            self.is_compared = True
        else:
            self.is_used = True
        return compare(int.__int__(self), other)

    def _use(self, method: Callable[..., Any], *args: Any) -> Any:
        self.is_used = True
        return method(self, *args)


for name in _COMPARISONS:
    setattr(AskedRank, f"__{name}__", partialmethod(AskedRank._compare, getattr(operator, name)))
for name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_CONVERSIONS):
    setattr(AskedRank, f"__{name}__", partialmethod(AskedRank._use, getattr(int, f"__{name}__")))
