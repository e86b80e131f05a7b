"""Make one of a Trainer's loops or connectors an instance of our subclass, for the length of a call.

Such a subclass is written, and type-checked, as a subclass of Lightning's class. At run time it is put in front of
whatever class the object has, in either namespace. Its annotations name the parts that its methods need.
"""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from typing import SupportsIndex

from lightning_dpx.patching import attributes_set


class SwappedIn:
    """Base of the classes that take the place of Lightning's."""

    @classmethod
    def attribute_names(cls) -> list[str]:
        return [name for each in cls.__mro__ if issubclass(each, SwappedIn) for name in inspect.get_annotations(each)]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """Copies and pickles are of Lightning's own class."""
        _, lightnings = type(self).__bases__
        reduced = super().__reduce_ex__(2)
        assert isinstance(reduced, tuple)
        _, _, state, *items = reduced
        ours = self.attribute_names()
        theirs = {name: value for name, value in state.items() if name not in ours}
        return lightnings.__new__, (lightnings,), theirs, *items


def swap_class(target: object, ours: type[SwappedIn], parts: Mapping[str, object], undo: ExitStack) -> None:
    """Give ``target`` our class, and those of ``parts`` that the class declares without a default."""
    original = type(target)
    own = {name: getattr(ours, name) if hasattr(ours, name) else parts[name] for name in ours.attribute_names()}
    assert not own.keys() & {*vars(target), *dir(original)}, "A part would hide an attribute of Lightning's."
    target.__class__ = type(original.__name__, (ours, original), {})
    undo.callback(setattr, target, "__class__", original)
    undo.enter_context(attributes_set(target, own))
