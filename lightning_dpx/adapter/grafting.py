"""Make one of a Trainer's loops or connectors an instance of our subclass, for the length of a call.

A graft is a dataclass whose fields are the parts that its methods need. It is written, and type-checked, as a subclass
of Lightning's class. At run time it is put in front of whatever class the object has, in either namespace.
"""

import dataclasses
from contextlib import ExitStack
from typing import SupportsIndex


class Graft:
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """Copies and pickles are of Lightning's own class."""
        ours, lightnings = type(self).__bases__
        reduced = super().__reduce_ex__(2)
        assert isinstance(reduced, tuple)
        _, _, state, *items = reduced
        parts = {field.name for field in dataclasses.fields(ours)}
        return _blank, (lightnings,), {name: value for name, value in state.items() if name not in parts}, *items


def _blank(cls: type[object]) -> object:
    return cls.__new__(cls)


def graft(target: object, onto_it: Graft, undo: ExitStack) -> None:
    original = type(target)
    parts = {field.name: getattr(onto_it, field.name) for field in dataclasses.fields(onto_it)}  # type: ignore[arg-type]
    assert not parts.keys() & {*vars(target), *dir(original)}, "A part would hide an attribute of Lightning's."
    target.__class__ = type(original.__name__, (type(onto_it), original), {})
    vars(target).update(parts)

    def remove() -> None:
        target.__class__ = original
        for name in parts:
            del vars(target)[name]

    undo.callback(remove)
