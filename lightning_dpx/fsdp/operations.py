"""torch's operators on sharded tensors, below autograd: on a rank's own rows where that is exact, and else gathered.

That serves any optimizer and any hook. AdamW and clipping never gather, and Muon or L-BFGS gather a tensor at a time.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.fsdp.peers import PEERS
from lightning_dpx.fsdp.rows import Shard, largest, norms_of, own_rows_of
from lightning_dpx.fsdp.tensor import Sharded, needs_only_a_shape, plainly
from lightning_dpx.view.arguments import leaves, mapped

aten = torch.ops.aten
_ON_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_COPIES = frozenset(
    ["copy", "fill", "zero", "clone", "_to_copy", "masked_fill", "zeros_like", "ones_like", "full_like", "empty_like"]
)
_ALSO_ELEMENTWISE = _COPIES | {"_amp_foreach_non_finite_check_and_unscale"}
_OVERWRITES = frozenset(["normal_", "uniform_", "bernoulli_", "random_", "exponential_", "copy_", "fill_", "zero_"])
_ADD_UP_GRADIENTS = (aten.add.Tensor, aten.clone.default)

Arguments = dict[str, Any]  # By their names in the operator's schema.


def _name(func: Any) -> str:
    return func.overloadpacket.__name__


@cache
def _is_elementwise(func: Any) -> bool:
    name = _name(func).removeprefix("_foreach_").removesuffix("_")
    if name.startswith("_fused_") or name in _ALSO_ELEMENTWISE:
        return name.startswith(_ON_LISTS) or name in _ALSO_ELEMENTWISE
    if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
        return False
    if not _name(func).startswith("_foreach_") and not func._schema.is_mutable:
        return torch.Tag.pointwise in func.tags
    packet = getattr(aten, name, None)
    is_pointwise = packet is not None and any(
        torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads()
    )
    return is_pointwise and name not in ("max", "min")  # Of one tensor, these are reductions.


@cache
def _written(func: Any) -> tuple[str, ...]:
    return tuple(each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write)


def _call(func: Any, arguments: Arguments) -> Any:
    """Call an operator with its arguments by name. Python cannot pass one named ``self`` in that way."""
    positional = [each.name for each in func._schema.arguments if not each.kwarg_only and each.name in arguments]
    return func(*map(arguments.get, positional), **{name: arguments[name] for name in arguments.keys() - positional})


def dispatch(cls: type, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
    """``Sharded.__torch_dispatch__``."""
    with plainly():
        if func in (aten.detach.default, aten.alias.default):
            return Sharded(args[0].dpx_shard, args[0])
        arguments = dict(zip((each.name for each in func._schema.arguments), args), **kwargs or {})
        if torch.Tag.inplace_view in func.tags:
            raise ConfigurationError(
                f"{_name(func)} changes a tensor's shape or memory in place, which dpx_fsdp cannot do to a sharded "
                "one. Change the model before the Trainer's call, or in configure_model."
            )
        if func.is_view:
            return _view(func, args, kwargs or {})
        rule = _RULES.get(func.overloadpacket, _on_rows if _is_elementwise(func) else _gathered)
        return rule(func, arguments)


def _view(func: Any, args: Sequence[Any], kwargs: Arguments) -> object:
    if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:  # Such as `reshape` in inference mode.
        return decomposed
    tensor, *rest = args
    shard = tensor.dpx_shard
    views = func(tensor.within(torch.empty(shard.shape, dtype=shard.dtype, device="meta")), *rest, **kwargs)
    if any(each.dtype != shard.dtype for each in leaves([views])):
        return func(tensor.within(shard.gathered().clone()), *rest, **kwargs)
    return mapped([views], lambda view: Sharded(shard, view))[0]


def _gathered(func: Any, arguments: Arguments) -> object:
    """Run on full tensors, and keep this rank's rows of those that are written to."""
    name = _name(func)
    if name.startswith(_ON_LISTS) and (count := len(next(iter(arguments.values())))) > 1:  # A tensor at a time.
        return _one_by_one(func, arguments, count)
    targets = [each for each in leaves([arguments.get(key) for key in _written(func)]) if type(each) is Sharded]
    first = next(iter(arguments.values()))
    ignores_first = needs_only_a_shape(name) or (name in _OVERWRITES and first in set(targets) and first.is_full)
    is_read = not ignores_first or any(type(each) is Sharded for each in leaves([*arguments.values()][1:]))
    full: dict[Shard, Tensor] = {}
    given: dict[int, Sharded] = {}

    def plain(value: Any) -> Any:
        if type(value) is not Sharded:
            return value
        shard = value.dpx_shard
        if shard not in full:
            is_target = any(each.dpx_shard is shard for each in targets)
            values = shard.gathered() if is_read else shard.rows.new_empty(shard.shape)
            full[shard] = values.clone() if is_target and is_read else values
        view = value.within(full[shard])
        given[id(view)] = value
        return view

    plain_arguments = mapped(arguments, plain)
    result = _call(func, plain_arguments)
    for shard in dict.fromkeys(each.dpx_shard for each in targets):
        shard.write(full[shard])
    return mapped([result], lambda value: given.get(id(value), value))[0] if targets else result


def _one_by_one(func: Any, arguments: Arguments, count: int) -> object:
    results: list[Tensor] = []
    for place in range(count):
        own = {name: value[place : place + 1] if type(value) is list else value for name, value in arguments.items()}
        results += _call(func, own) or []
    return results or None


def _on_rows(func: Any, arguments: Arguments) -> object:
    """Run an elementwise operator on this rank's rows, if all that it writes is sharded."""
    written = _written(func)
    makes_shards = PEERS.in_step or (func in _ADD_UP_GRADIENTS and torch._C._current_graph_task_id() != -1)
    if not (written or makes_shards):  # Other ranks may not come here, and could not give their rows of the result.
        return _gathered(func, arguments)
    is_on_lists = _name(func).startswith(_ON_LISTS)
    # An operator on lists makes one call for each place in them.
    columns: dict[str, list[Any]] = {
        name: list(value) if is_on_lists else [value]
        for name, value in arguments.items()
        if (type(value) is list and value and isinstance(value[0], Tensor))
        or (not is_on_lists and isinstance(value, Tensor))
    }
    calls = list(zip(*columns.values()))
    shapes = [next((each.shape for each in call if type(each) is Sharded), None) for call in calls]
    is_written = [name in written for name in columns]
    is_local = all(
        shape is None or all(map(_has_rows_of, [shape] * len(call), call, is_written))
        for shape, call in zip(shapes, calls)
    )
    if not is_local or not any(shapes):
        return _gathered(func, arguments)

    local = dict(arguments)
    for name, column in columns.items():
        rows = [_rows_of(each, shape, is_written=name in written) for each, shape in zip(column, shapes)]
        local[name] = rows if is_on_lists else rows[0]
    result = _call(func, local)
    if written:
        return None if is_on_lists else arguments[written[0]]
    pairs = zip(result if is_on_lists else [result], shapes)
    results = [rows if shape is None else Sharded(Shard(rows.contiguous(), shape)) for rows, shape in pairs]
    return results if is_on_lists else results[0]


def _has_rows_of(shape: torch.Size, operand: Tensor, is_written: bool) -> bool:
    if type(operand) is Sharded:
        return operand.shape == shape and operand.is_full
    is_broadcast = operand.ndim <= len(shape) and all(
        own in (1, size) for own, size in zip(operand.shape[::-1], shape[::-1])
    )
    return is_broadcast and not is_written and operand.layout == torch.strided


def _rows_of(operand: Tensor, shape: torch.Size | None, *, is_written: bool) -> Tensor:
    if type(operand) is Sharded:
        return operand.dpx_shard.to_write() if is_written else operand.dpx_shard.rows
    return operand if shape is None or not operand.ndim else own_rows_of(operand.expand(shape))


def _norm(func: Any, arguments: Arguments) -> object:
    """For clipping, and for logging."""
    order, dtype, given = arguments.get("ord", 2), arguments.get("dtype"), arguments["self"]
    tensors = given if type(given) is list else [given]
    sharded = [each for each in tensors if type(each) is Sharded]
    if (
        order <= 0
        or arguments.get("dim")
        or arguments.get("keepdim")
        or "out" in arguments
        or not all(each.is_full for each in sharded)
    ):
        return _gathered(func, arguments)
    found = iter(norms_of([each.dpx_shard for each in sharded], order, dtype))
    norms = [
        next(found) if type(each) is Sharded else torch.linalg.vector_norm(each, order, dtype=dtype) for each in tensors
    ]
    return norms if type(given) is list else norms[0]


def _unscale(func: Any, arguments: Arguments) -> None:
    """The gradient scaler must skip a step on all ranks, if one has found an infinity."""
    _on_rows(func, arguments)
    arguments["found_inf"].copy_(largest(arguments["found_inf"]))


_RULES: dict[object, Callable[[Any, Arguments], object]] = {
    aten.linalg_vector_norm: _norm,
    aten._foreach_norm: _norm,
    aten._amp_foreach_non_finite_check_and_unscale_: _unscale,
}
Sharded.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
