"""Send each operation on a sliced tensor to its rule."""

import types
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_dpx.view import autograd
from lightning_dpx.view.rules import along, attributes, draws, indexing, layers, losses, pointwise, products, shapes
from lightning_dpx.view.rules.table import RULES, NoRuleError
from lightning_dpx.view.tensor import Sliced
from lightning_dpx.view.whole import name_of, run_whole

FAMILIES = (along, attributes, autograd, draws, indexing, layers, losses, pointwise, products, shapes)  # Of RULES.
_OF_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)  # They need the rows' graph.


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    first = args[0] if args and type(args[0]) is Sliced else _first_sliced((args, kwargs))
    if first is None:
        return run_whole(name_of(func), func, args, kwargs)
    if first.whole is not None and not first.view_.backwards and func not in _OF_AUTOGRAD:
        return _run_settled(func, args, kwargs)
    if (rule := RULES.get(func)) is not None and kwargs.get("out") is None:
        first.view_.check_open()
        try:
            return rule(func, *args, **kwargs)
        except NoRuleError:
            pass
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
                raise  # From the rule's body. Otherwise the call only spells its arguments in another way.
    elif getattr(func, "__globals__", None) is vars(F):
        return _body_of(func)(*args, **kwargs)
    return run_whole(name_of(func), func, args, kwargs)


def _first_sliced(values: object) -> Sliced | None:
    return next((leaf for leaf in tree_leaves(values) if type(leaf) is Sliced), None)


def _run_settled(func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> object:
    def whole(tensor: Sliced) -> object:
        if tensor.whole is None:
            tensor.view_.check_open()
        return tensor.whole

    args, kwargs = tree_map_only(Sliced, whole, (args, kwargs))
    return func(*args, **kwargs)


@cache
def _body_of(func: Any) -> Callable[..., object]:
    """A function of torch.nn.functional without its first lines, which would hand the call to us again.

    Most only check their arguments and call other operations, and those have the rules.
    """
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**vars(F), **dict.fromkeys(checks, lambda *_: False)}
    body = types.FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


Sliced.dispatch = staticmethod(dispatch)
