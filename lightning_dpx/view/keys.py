"""The key of a call on sliced tensors: all that its rule can decide by. That is shapes, types, splits and constants.

A loop over a call's arguments would take longer than a small operation does. So each function gets a lookup, which is
written as source, with a straight branch for each pattern of arguments that it has been called with.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, count, groupby
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_dpx.view.fallback import with_global_shapes
from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.sliced import Form, Sliced
from lightning_dpx.view.split import Rows
from lightning_dpx.view.view import State

NOT_REPLAYED = object()
_MOST_FORMS = 2**14
_MOST_FUNCTIONS = 2**12
_MOST_BRANCHES = 64  # Of one function.
_MOST_CONDITIONS = 48  # Of one pattern. On a long list of tensors, a rule costs little beside the work.
_MOST_COMPARED = 3  # A key tells which of a call's first sliced tensors are the same one, as in self-attention.
_PLAIN = (Tensor, nn.Parameter)
_CONSTANTS = (int, bool, str, torch.dtype, torch.device, torch.memory_format, torch.layout)
_SEQUENCES = (tuple, list, torch.Size)
_CLASSES = {kind.__name__: kind for kind in (Sliced, float, slice, *_PLAIN, *_CONSTANTS, *_SEQUENCES)}
_LOOK_UP = """\
view = {first}.view_
if view.recorder or view.operands or view.aliases.in_use or view.has_replicas or view.state is CLOSED:
    return NOT_REPLAYED
try:
    key = {key}
except (NoKeyError, RuntimeError):  # A nested tensor has no shape.
    return NOT_REPLAYED
if type(replay := known.get(key)) is not FunctionType:
    return learn(key, (func, args, kwargs or {{}}), [{tensors}], {first})
try:
    return replay(view, {tensors})
except (RuntimeError, ValueError, IndexError) as error:
    raise with_global_shapes(error, func, args, kwargs or {{}}) from error.__cause__"""

Key = tuple[object, ...]
Call = tuple[Any, Sequence[Any], dict[str, Any]]  # A function and its arguments.
Lookup = Callable[[Any, Sequence[Any], dict[str, Any] | None], object]
Learn = Callable[[Key, Call, Sequence[Tensor], Sliced], object]
_forms: dict[Key, Form] = {}


class NoKeyError(Exception):
    """An argument is of a kind that keys do not describe."""


def form_of(x: Sliced) -> Form:
    split, rows = x.split_, x.split_.rows
    if type(rows) is not Rows or x.view_.is_traced:
        raise NoKeyError
    parts = parts_of(x.local)
    strides = tuple((part.stride(), part.storage_offset()) for part in parts) if rows.are_thin else None
    place = rows.rank, tuple(rows.devices), x.view_.names is None  # One process needs no origins.
    key = x.global_shape, split, place, x.layout_, strides, parts[0].dtype, parts[0].device
    if key not in _forms:
        if len(_forms) >= _MOST_FORMS:
            _forms.clear()
        _forms[key] = Form(x.global_shape, split, x.layout_, parts[0].dtype, parts[0].device, rows.are_thin)
    x.form = _forms[key]
    return x.form


def repeats_unseen(tensors: Sequence[Tensor]) -> bool:
    """Whether a call has some local tensor twice, and another call with its key may not."""
    sliced = [each for each in tensors if type(each) is Sliced]
    compared = {id(each): each for each in sliced[:_MOST_COMPARED]}.values()
    given = [part for each in (*compared, *sliced[_MOST_COMPARED:]) for part in parts_of(each.local)]
    given += (each for each in tensors if type(each) is not Sliced)
    return len(set(map(id, given))) < len(given)


class _Branch(NamedTuple):
    """The source that serves calls of one pattern."""

    conditions: list[str]  # They recognize such a call, and name its arguments.
    lines: list[str]


class _Pattern:
    """How a call's arguments are nested, and their classes."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._conditions = [f"len(args) == {len(args)}"]
        self._terms = ["has_grad()", "view.policy.batch_sizes"]  # Of the key.
        self._tensors: dict[str, Any] = {}  # By their names in the source.
        for place, value in enumerate(args):
            self._add(f"args[{place}]", value)
        self._conditions.append(f"kwargs and tuple(kwargs) == {tuple(kwargs)!r}" if kwargs else "not kwargs")
        for name, value in kwargs.items():
            self._add(f"kwargs[{name!r}]", value)

    def _add(self, place: str, value: Any) -> None:
        kind, name = type(value), f"a{len(self._conditions)}"
        if len(self._conditions) > _MOST_CONDITIONS:
            raise NoKeyError
        if value is None or value is ...:
            self._conditions.append(f"{place} is {'None' if value is None else '...'}")
            return
        if _CLASSES.get(kind.__name__) is not kind:
            raise NoKeyError
        self._conditions.append(f"type({name} := {place}) is {kind.__name__}")
        if kind is Sliced:
            self._tensors[name] = value
            self._terms.append(f"{name}.form or form_of({name})")
        elif kind in _PLAIN:
            self._tensors[name] = value
            self._terms += f"{name}.shape", f"{name}.dtype", f"{name}.device", f"{name}.layout"
        elif kind in _SEQUENCES:
            self._conditions[-1] += f" and len({name}) == {len(value)}"
            for number, item in enumerate(value):
                self._add(f"{name}[{number}]", item)
        elif kind is slice:
            for end in ("start", "stop", "step"):
                if type(getattr(value, end)) not in (int, type(None)):
                    raise NoKeyError
                self._add(f"{name}.{end}", getattr(value, end))
        else:
            self._terms.append(f"{name} or repr({name})" if kind is float else name)  # 0.0 equals -0.0.

    def branch(self, number: int) -> _Branch:
        """``number`` stands for the function and the pattern in the key."""
        sliced = [name for name, tensor in self._tensors.items() if type(tensor) is Sliced]
        if not sliced or self._tensors[first := sliced[0]].view_.is_traced:
            raise NoKeyError
        terms = [str(number), *self._terms, f"has_autocast() and _autocast_of({first}.form.device)"]
        terms += (f"{one} is {other}" for one, other in combinations(sliced[:_MOST_COMPARED], 2))
        # Where a device has one row or none, a result's layout is worked out from the strides of all operands.
        if plain := [name for name, tensor in self._tensors.items() if type(tensor) is not Sliced]:
            strides = "".join(f"{name}.layout is strided and {name}.stride(), " for name in plain)
            terms.append(f"{first}.form.is_thin and ({strides})")
        source = _LOOK_UP.format(first=first, key=", ".join(terms), tensors=", ".join(self._tensors))
        return _Branch(self._conditions, source.splitlines())


def _autocast_of(device: torch.device) -> tuple[torch.dtype, bool]:
    return torch.get_autocast_dtype(kind := device.type), torch.is_autocast_enabled(kind)


def _as_ifs(branches: Sequence[_Branch], depth: int = 0) -> Iterator[str]:
    """Nest sorted branches, so that they share the conditions that they begin with."""
    indent = " " * (depth + 1)
    if len(branches[0].conditions) == depth:
        yield from (indent + line for line in branches[0].lines)
        return
    for condition, alike in groupby(branches, lambda branch: branch.conditions[depth]):
        yield f"{indent}if {condition}:"
        yield from _as_ifs(list(alike), depth + 1)


class Lookups(dict[object, Lookup]):
    """By function, its lookup. That runs a call's replay from ``known``, and has any other call learnt.

    It gives ``NOT_REPLAYED`` if the call has no key, or its view is in a state that replays do not follow.
    """

    def __init__(self, known: dict[Key, Any], learn: Learn) -> None:
        self._branches: dict[object, list[_Branch]] = {}
        self._numbers = count()
        self._globals = {
            **_CLASSES,
            **{each.__name__: each for each in (NoKeyError, form_of, with_global_shapes, _autocast_of)},
            "CLOSED": State.CLOSED,
            "FunctionType": FunctionType,
            "NOT_REPLAYED": NOT_REPLAYED,
            "add_branch": self._add_branch,
            "has_autocast": torch._C._is_any_autocast_enabled,
            "has_grad": torch.is_grad_enabled,
            "known": known,
            "learn": learn,
            "strided": torch.strided,
        }

    def __missing__(self, func: object) -> Lookup:
        return self._add_branch

    def _add_branch(self, func: object, args: Sequence[Any], kwargs: dict[str, Any] | None) -> object:
        """Look up a call that meets no branch of its function's, by writing one for it."""
        branches = self._branches.get(func, [])
        if len(branches) >= _MOST_BRANCHES:
            return NOT_REPLAYED
        try:
            branches = sorted([*branches, _Pattern(args, kwargs or {}).branch(next(self._numbers))])
        except NoKeyError:
            return NOT_REPLAYED
        lines = ["def lookup(func, args, kwargs):", *_as_ifs(branches), " return add_branch(func, args, kwargs)"]
        defined: dict[str, Lookup] = {}
        exec(compile("\n".join(lines), "<lookup>", "exec"), self._globals, defined)
        if len(self) >= _MOST_FUNCTIONS:
            self.clear()
            self._branches.clear()
        self._branches[func] = branches
        self[func] = defined["lookup"]
        return defined["lookup"](func, args, kwargs)
