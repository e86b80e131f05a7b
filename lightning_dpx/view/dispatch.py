"""Send each operation on a sliced tensor to its rule, and each on a pending sum to wait or to run.

Every operation of a step passes through here, so its cost is the view's cost to the host.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.shards import ShardedTensor
from lightning_dpx.view import autograd, origins, replays
from lightning_dpx.view.arguments import by_position, first_of, leaves
from lightning_dpx.view.autograd import OF_AUTOGRAD
from lightning_dpx.view.fallback import name_of, run_gathered, with_global_shapes, with_replicas
from lightning_dpx.view.following import current
from lightning_dpx.view.keys import NOT_REPLAYED, Lookups
from lightning_dpx.view.local_map import OPERATORS, declaration_of, run_declared
from lightning_dpx.view.pending import Pending, with_plain
from lightning_dpx.view.rules import (
    along,
    attention,
    attributes,
    draws,
    indexing,
    layers,
    losses,
    pieces,
    pointwise,
    products,
    recurrent,
    scatters,
    shapes,
)
from lightning_dpx.view.rules.table import RULES, NoRuleError, is_written_in_python, named
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.subclasses import is_subclass, run_as_subclass
from lightning_dpx.view.thin import follow_layout
from lightning_dpx.view.view import State
from lightning_dpx.view.wrapper import without_dispatch

FAMILIES = (
    along,
    attention,
    attributes,
    autograd,
    draws,
    indexing,
    layers,
    losses,
    pieces,
    pointwise,
    products,
    recurrent,
    scatters,
    shapes,
)
# The results of the other families are new tensors, whatever their operands' strides.
_FOLLOW_STRIDES = frozenset(each.__name__ for each in (along, attributes, draws, indexing, pieces, pointwise, shapes))
# Plain operands of these may give only a shape or a type, and so may be uninitialized.
_IGNORE_VALUES = frozenset(each.__name__ for each in (attributes, autograd, shapes))
# Most functions of torch.nn.functional only check their arguments and call other operations, and those have the rules.
_body_of = cache(without_dispatch)
_CLOSED = State.CLOSED

# On pending sums. Those that wait can neither fail on some values, nor draw.
_WAITS = frozenset(
    named(
        "abs add clamp clamp_max clamp_min clip clone detach div double eq exp float flatten ge gt isfinite isnan le "
        "log log10 log1p log2 lt masked_fill maximum mean minimum mul nan_to_num ne neg reciprocal relu reshape rsqrt "
        "sigmoid sqrt square squeeze stack sub sum true_divide unsqueeze view __add__ __radd__ __sub__ __rsub__ "
        "__mul__ __rmul__ __truediv__ __rtruediv__ __rdiv__ __neg__ __pow__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ "
        "to __getitem__"
    )
) | {torch.where}
_WAITS_IN_PLACE = frozenset(named("add_ sub_ mul_ div_ clamp_ __iadd__ __isub__ __imul__ __itruediv__ __idiv__"))
_ASKS_FOR_TYPE = frozenset(
    named("numel nelement ndimension is_floating_point is_complex is_cuda is_cpu layout __len__")
)
_ASKS_FOR_VALUE = frozenset(named("item tolist grad_fn __bool__ __float__ __int__ __index__ __format__"))
_IS_TRACKED = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_GRADIENT = Tensor.grad.__get__  # type: ignore[union-attr]


def on_sliced(cls: type, func: Any, kinds: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None) -> object:
    """``Sliced.__torch_function__``: replay what the rule has done for a call like this one, or else run it."""
    result = lookups[func](func, args, kwargs)
    return _by_rule(func, args, kwargs or {}, kinds) if result is NOT_REPLAYED else result


def _by_rule(func: Any, args: Sequence[Any], kwargs: dict[str, Any], kinds: Sequence[type] = ()) -> object:
    """Run a rule on the local rows, or else gather the operands."""
    if len(kinds) > 1:
        if _has_shards(func, kinds):
            return NotImplemented
        if any(map(is_subclass, kinds)) and func not in OF_AUTOGRAD:
            return run_as_subclass(func, kinds, args, kwargs)
        args, kwargs = with_plain((args, kwargs))
    first = args[0] if args and type(args[0]) is Sliced else first_of(Sliced, (args, kwargs))
    if first is None:
        return run_gathered(name_of(func), func, args, kwargs)
    view = first.view_
    if func in OF_AUTOGRAD:
        view.refuse_recording()
    elif view.has_replicas and (replaced := with_replicas(args, kwargs)):
        return func(*replaced[0], **replaced[1])
    if view.aliases.in_use:
        rows = [each.local for each in leaves((args, kwargs)) if type(each) is Sliced]
        view.aliases.catch_up(rows, is_assignment=func is Tensor.__setitem__)
    if view.names is not None and not view.is_in_rule:
        view.sums.origin = origins.of_call(func, args, kwargs, view.names)
    if view.is_in_rule or func in OF_AUTOGRAD:  # The latter may run the user's hooks.
        return _apply_rule(func, args, kwargs, first)
    view.is_in_rule = True
    try:
        return _apply_rule(func, args, kwargs, first)
    finally:
        view.is_in_rule = False


def _has_shards(func: Any, kinds: Sequence[type]) -> bool:
    """Whether an operand is a sharded tensor, which gathers itself and then makes the call again."""
    return func not in OF_AUTOGRAD and any(issubclass(kind, ShardedTensor) for kind in kinds)


def _apply_rule(func: Any, args: Sequence[Any], kwargs: dict[str, Any], first: Sliced) -> object:
    view = first.view_
    rule = RULES.get(func) or RULES.get(getattr(func, "_qualified_op_name", None))
    if rule is not None and kwargs.get("out") is None:
        if view.state is _CLOSED and first.replica is None:
            view.check_open()
        origin = view.sums.origin
        try:
            result = rule(func, *args, **kwargs)
        except NoRuleError:
            pass
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
                raise  # From the rule's body. Otherwise the call only spells its arguments in another way.
            placed, others = by_position(func, args, kwargs)
            if len(placed) > len(args):
                return _apply_rule(func, placed, others, first)
        except (RuntimeError, ValueError, IndexError) as error:
            raise with_global_shapes(error, func, args, kwargs) from error.__cause__
        else:
            if first.split_.rows.are_thin and rule.__module__ in _FOLLOW_STRIDES:
                follow_layout(result, func, args, kwargs)
            if view.operands is not None and rule.__module__ not in _IGNORE_VALUES:
                view.operands.note(leaves((args, kwargs)), origin)
            return result
    if is_written_in_python(func):
        return _body_of(func)(*args, **kwargs)
    if isinstance(func, OPERATORS) and (declared := declaration_of(func)):
        return run_declared(current() or view, declared, func, func, args, kwargs)
    return run_gathered(name_of(func), func, args, kwargs)


def on_pending(cls: type, func: Any, kinds: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None) -> object:
    """``Pending.__torch_function__``: defer an operation that cannot fail, and else exchange the sums first."""
    kwargs = kwargs or {}
    if len(kinds) > 1 and _has_shards(func, kinds):
        return NotImplemented
    if len(kinds) > 1 and any(map(is_subclass, kinds)) and func not in OF_AUTOGRAD:
        return run_as_subclass(func, kinds, args, kwargs)
    first = args[0] if args and type(args[0]) is Pending else None
    in_place = func in _WAITS_IN_PLACE
    if in_place or func in _WAITS:
        sums = (first if first is not None else first_of(Pending, (args, kwargs))).sums
        result = sums.defer(func, args, kwargs, in_place=in_place) if _cannot_fail(func, args, kwargs) else None
        if result is not None:
            return result
    elif first is not None and len(kinds) == 1:
        if func in _ASKS_FOR_TYPE:
            return func(first.local)
        if func == _IS_TRACKED:
            return first.is_tracked if first.value is None else first.known().requires_grad
        if func == _GRADIENT:
            return first.retained_gradient()
        if func in _ASKS_FOR_VALUE:
            return func(first.known(), *args[1:], **kwargs)
    args, kwargs = with_plain((args, kwargs))
    return func(*args, **kwargs)


def _cannot_fail(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if func is Tensor.__getitem__:
        return type(args[1]) is int
    if func is torch.where:  # With a condition alone, it lists positions.
        return len(args) + len(kwargs) == 3
    return "rounding_mode" not in kwargs


lookups = Lookups(replays.known, partial(replays.learn, _by_rule))
_DISPATCHERS: dict[Any, Any] = {Sliced: on_sliced, Pending: on_pending}
for kind, dispatcher in _DISPATCHERS.items():
    kind.__torch_function__ = classmethod(dispatcher)
