"""Operations on each element, whose operands broadcast."""

from typing import Any

import torch
import torch.nn.functional as F

from lightning_dpx.view.rules.table import (
    first_sliced,
    from_right,
    need,
    only_sliced,
    part,
    result_from_right,
    rule,
    writing,
)
from lightning_dpx.view.sliced import Sliced

_NAMES = """
    abs acos add addcdiv addcmul asin atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil celu clamp
    clamp_max clamp_min clip cos cosh digamma div divide elu eq erf erfc erfinv exp exp2 expit expm1 floor floor_divide
    fmod ge gelu gt hardshrink hardtanh isclose isfinite isinf isnan le leaky_relu lerp lgamma log log10 log1p log2
    logaddexp logical_and logical_not logical_or logical_xor logit logsigmoid lt masked_fill maximum minimum mul
    multiply nan_to_num ne neg pow reciprocal relu remainder round rsqrt rsub selu sigmoid sign sin sinh softplus
    softshrink sqrt square sub subtract tan tanh threshold true_divide trunc xlog1py xlogy
"""
_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor"
_OTHER_OPERATORS = "__neg__ __invert__ __abs__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__"
_ACTIVATIONS = (F.silu, F.mish, F.relu6, F.hardswish, F.hardsigmoid, F.hardtanh, F.elu, F.leaky_relu, F.relu)


def on_parts(func: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> Sliced:
    x = first_sliced((*args, *kwargs.values()))
    split = from_right(x)
    local = func(*[part(each, split) for each in args], **{name: part(each, split) for name, each in kwargs.items()})
    return result_from_right(x, local, split)


@rule(_NAMES, _OTHER_OPERATORS, *(f"__{name}__ __r{name}__" for name in _OPERATORS.split()))
def _pointwise(func: Any, /, *args: object, **kwargs: object) -> Sliced:
    return on_parts(func, args, kwargs)


@rule("copy_ fill_ zero_", *(f"{name}_" for name in _NAMES.split()), *(f"__i{name}__" for name in _OPERATORS.split()))
def _in_place(func: Any, x: object, /, *args: object, **kwargs: object) -> Sliced:
    x = first_sliced([x])
    split = from_right(x)
    parts = [part(each, split) for each in args]
    named_parts = {name: part(each, split) for name, each in kwargs.items()}
    func(writing(x), *parts, **named_parts)
    return x


@rule(*_ACTIVATIONS)
def _activation(func: Any, x: Sliced, /, *args: object, **kwargs: object) -> Sliced:
    return _in_place(func, x, *args, **kwargs) if kwargs.get("inplace") else x.like(func(x.local, *args, **kwargs))


@rule("where")
def _where(func: Any, /, *args: object, **kwargs: object) -> Sliced:
    need(len(args) + len(kwargs) == 3)  # With a condition alone, it lists positions.
    return on_parts(func, args, kwargs)


@rule("isin")
def _isin(func: Any, elements: object, test_elements: object, **kwargs: object) -> Sliced:
    x = only_sliced(elements, [test_elements])
    return x.like(func(x.local, test_elements, **kwargs))


@rule(torch.broadcast_tensors)
def _broadcast(func: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))
    return tuple(each.expand(shape) for each in tensors)
