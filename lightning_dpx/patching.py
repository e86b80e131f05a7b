"""Replace a method or an attribute for a while."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

_INHERITED = object()


class Override:
    """A replacement for a bound method. Copies and pickles of its owner get the plain method back."""

    def __init__(self, owner: object, name: str, replacement: Callable[..., object]) -> None:
        self.__wrapped__ = getattr(owner, name)
        self._replacement = replacement
        self._owner = owner
        self._name = name
        self._shadows = name in vars(owner)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._replacement(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        if self._shadows:
            return operator.getitem, ([self.__wrapped__], 0)
        return partial, (_call_method, self._owner, self._name)

    def remove(self) -> None:
        if self._shadows:
            vars(self._owner)[self._name] = self.__wrapped__
        else:
            vars(self._owner).pop(self._name, None)


def _call_method(owner: object, name: str, /, *args: object, **kwargs: object) -> object:
    """Call a method by name, since pickle cannot find one whose name starts with two underscores."""
    return getattr(type(owner), name)(owner, *args, **kwargs)


@contextmanager
def attributes_set(owner: object, values: Mapping[str, object]) -> Iterator[None]:
    """Set attributes for the length of a block, past any ``__setattr__`` that forbids it."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        # The others stay in place: removing a module's name makes Python look all of them up the slow way again.
        for name in values.keys() - before.keys():
            del attributes[name]
        attributes.update(before)


class Replaced:
    """Sets attributes of classes or modules for the length of a block. Each is given by its owner and its name."""

    def __init__(self, values: Mapping[tuple[object, str], object]) -> None:
        self._values = values

    def __enter__(self) -> "Replaced":
        self._originals = {(owner, name): vars(owner).get(name, _INHERITED) for owner, name in self._values}
        for (owner, name), value in self._values.items():
            setattr(owner, name, value)
        return self

    def __exit__(self, *_: object) -> None:
        for (owner, name), original in self._originals.items():
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within the block, bring the originals back for a while."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


class Patches(ExitStack):
    """A stack of overrides and other clean-up, which ``close`` undoes in reverse order."""

    def wrap(self, owner: object, name: str, replacement: Callable[..., object]) -> None:
        """Make ``owner.name(...)`` call ``replacement(original, ...)``."""
        override = vars(owner)[name] = Override(owner, name, replacement)
        self.callback(override.remove)

    def after(self, owner: object, name: str, action: Callable[[], object]) -> None:
        def replacement(original: Callable[..., object], *args: object, **kwargs: object) -> object:
            result = original(*args, **kwargs)
            action()
            return result

        self.wrap(owner, name, replacement)

    def mute(self, owner: object, name: str) -> None:
        self.replace(owner, name, lambda *args, **kwargs: None)

    def replace(self, owner: object, name: str, replacement: Callable[..., object]) -> None:
        self.wrap(owner, name, lambda _, *args, **kwargs: replacement(*args, **kwargs))
