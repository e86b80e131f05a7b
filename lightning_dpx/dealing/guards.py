"""Keep a batch that runs ahead of its turn from using what the batches before it have yet to write."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from lightning_dpx.errors import DPXError, users_line
from lightning_dpx.step.snapshot import Variable
from lightning_dpx.view_choice import Reason

_reasons: ContextVar[list[Reason] | None] = ContextVar("reasons", default=None)
_USES = "len iter next contains getitem setitem delitem bool int float index eq ne lt le gt ge repr str format call"
_USES += " add radd sub rsub isub mul rmul imul truediv rtruediv matmul rmatmul neg enter exit reduce_ex"


class OrderError(DPXError):
    """A batch that runs ahead of its turn has done something that is right only in order."""


class Write(NamedTuple):
    """A call that a batch would have made on an object of the model, and that is made when its turn comes."""

    path: str
    method: str
    args: tuple[Any, ...]


@contextmanager
def running_ahead() -> Iterator[list[Reason]]:
    """Yields a list of the causes given to ``needs_order``, since the user's code may catch its error."""
    reasons: list[Reason] = []
    token = _reasons.set(reasons)
    try:
        yield reasons
    finally:
        _reasons.reset(token)


def needs_order(doing: str) -> None:
    """End a batch that runs ahead of its turn, before it does this. Anywhere else, nothing happens."""
    if (reasons := _reasons.get()) is not None:
        reasons.append(Reason(f"the step {doing}", line=users_line()))
        raise OrderError(reasons[-1].cause)


class Guard:
    """Stands in an object's place while a batch runs ahead. Any use of it needs order, except by another thread."""

    def __init__(self, guarded: object, path: str, writes: list[Write]) -> None:
        vars(self).update(guarded=guarded, path=path, writes=writes)

    def __getattr__(self, name: str) -> Any:
        needs_order(f"uses {self.path}")
        return getattr(self.guarded, name)

    def __setattr__(self, name: str, value: object) -> None:
        self.__getattr__("__setattr__")(name, value)

    __class__ = property(lambda self: self.__getattr__("__class__"))


def _use(name: str) -> Callable[..., object]:
    return lambda guard, *args, **kwargs: guard.__getattr__(name)(*args, **kwargs)


for _name in _USES.split():  # Python looks these up on the class.
    setattr(Guard, f"__{_name}__", _use(f"__{_name}__"))


class ListGuard(Guard):
    """The guard of a list, which notes what is added to its end."""

    __class__ = list

    def append(self, item: object) -> None:
        self.extend([item])

    def extend(self, items: Iterable[object]) -> None:
        if _reasons.get() is None:
            self.guarded.extend(items)
        else:
            self.writes.append(Write(self.path, "extend", (list(items),)))

    def __iadd__(self, items: Iterable[object]) -> "ListGuard":
        self.extend(items)
        return self


@contextmanager
def swapped(replacements: Iterable[tuple[Variable, object]]) -> Iterator[None]:
    """Give variables other values for the length of a block. One that the block sets keeps what it got."""
    earlier = [(variable, variable.get(), value) for variable, value in replacements]
    for variable, _, value in earlier:
        variable.set(value)
    try:
        yield
    finally:
        for variable, original, value in earlier:
            if variable.get() is value:
                variable.set(original)
