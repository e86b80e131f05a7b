"""Run a kernel on each device's own rows, once somebody has declared how it maps them."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial, wraps
from itertools import accumulate, pairwise
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import ConfigurationError, IdleDevicesWarning, is_out_of_memory
from lightning_dpx.patching import attributes_set
from lightning_dpx.view import origins, rng
from lightning_dpx.view.arguments import leaves, mapped
from lightning_dpx.view.collectives import join_rows
from lightning_dpx.view.declarations import OF_LIBRARIES, Arguments, Declaration, Dim, Outputs, ask, names_read_by
from lightning_dpx.view.following import current, is_followed
from lightning_dpx.view.functions import as_operands, run_metered, run_replicated, sliced_like
from lightning_dpx.view.kernel_call import REDUCED, KernelCall
from lightning_dpx.view.pending import own_saving
from lightning_dpx.view.rules.table import part, plain, writing
from lightning_dpx.view.sliced import Sliced, cut_from, is_in_checkpoint
from lightning_dpx.view.split import Rows, Split
from lightning_dpx.view.subclasses import inside
from lightning_dpx.view.view import View

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
_Outputs = Outputs | Callable[..., Outputs | None]
_Count = Callable[..., Tensor | int] | None

OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_LOCAL = {"is_local": True, "may_cut": False}
_SAMPLE_ELEMENTS = 2**20  # Of the largest argument in a check, as far as the next two allow.
_FEWEST_ROWS = 3
_MOST_ROWS = 256
_declared: dict[object, Declaration] = {}  # By class, or by an operator's name.


@overload
def local_map(kernel: Kernel, /, *, inputs: Mapping[Any, Dim], outputs: _Outputs, count: _Count = None) -> Kernel: ...


@overload
def local_map(*, inputs: Mapping[Any, Dim], outputs: _Outputs, count: _Count = None) -> Callable[[Kernel], Kernel]: ...


def local_map(kernel: Any = None, /, *, inputs: Any, outputs: Any, count: Any = None) -> Any:
    """Declare how a kernel maps rows, so that each device runs it on its own and not on all.

    >>> local_map(RMSNormFunction, inputs={"x": ...}, outputs=...)
    >>> @local_map(inputs={"x": 0, "labels": 0}, outputs="mean", count=lambda labels: (labels != -100).sum())
    ... def fused_loss(x, weight, labels): ...

    Outside a step under the global view this changes nothing. In one, the first call is compared with the unsliced
    call on a sample of the rows, in values and gradients, and a wrong declaration raises a ``DPXError``.

    Args:
        kernel: An ``autograd.Function`` class or an operator, which is then declared wherever it is called, or any
            other callable, of which only the returned wrapper is. Leave it out to get a decorator.
        inputs: The dimension of the rows in each argument that has some, by the argument's name or position. ``...``
            is any dimension but the last. The other arguments go to every device.
        outputs: For all results, or in a tuple for each: the dimension of its rows, ``...`` for that of the inputs,
            ``"sum"`` or ``"mean"``. Or a function that returns this, or None for a call that needs all rows.
        count: A function that returns what a mean was divided by. The default is the number of rows.
            Both functions get those of the kernel's arguments that their own parameters name.
    """
    if kernel is None:
        return partial(local_map, inputs=inputs, outputs=outputs, count=count)
    declared = Declaration(inputs, outputs, count)
    target = getattr(kernel, "_opoverload", kernel)  # That of a `torch.library.custom_op`.
    if fault := _fault_in(declared, target):
        raise ConfigurationError(f"local_map cannot declare {_name_of(target)}: {fault}.")
    if _is_function(target) or isinstance(target, OPERATORS):
        _declared[target if _is_function(target) else _name_of(target)] = declared
        if not isinstance(kernel, OPERATORS):
            return kernel

    @wraps(kernel)
    def on_rows(*args: Any, **kwargs: Any) -> Any:
        view = current()
        if view is None or not is_followed(view, args, kwargs):
            return kernel(*args, **kwargs)
        return run_declared(view, declared, kernel, kernel, *as_operands(args, kwargs))

    return on_rows


def _is_function(kernel: object) -> bool:
    return isinstance(kernel, type) and issubclass(kernel, Function)


def _name_of(kernel: Any) -> str:
    if isinstance(kernel, OPERATORS):
        return ".".join(str(kernel).split(".")[:2])
    return str(getattr(kernel, "__name__", type(kernel).__name__))


@lru_cache(1024)
def _parameters(kernel: Any) -> tuple[list[str], Arguments]:
    """The names of a kernel's positional parameters, and the defaults of all, with None for those without."""
    if isinstance(kernel, OPERATORS):
        overload = getattr(kernel, kernel.overloads()[0]) if isinstance(kernel, OPERATORS[1]) else kernel
        schema = overload._schema.arguments
        return [each.name for each in schema if not each.kwarg_only], {each.name: each.default_value for each in schema}
    try:
        found = list(inspect.signature(kernel.forward if _is_function(kernel) else kernel).parameters.values())
    except ValueError:  # An extension's function.
        return [], {}
    found = found[_is_function(kernel) and kernel.setup_context == Function.setup_context :]  # Without `ctx`.
    defaults: Arguments = {each.name: None if each.default is each.empty else each.default for each in found}
    return [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD], defaults


def _fault_in(declared: Declaration, kernel: Any) -> str:
    """What is wrong with a declaration, as far as the kernel's signature shows."""
    if not callable(kernel) or not isinstance(declared.inputs, Mapping) or not declared.inputs:
        return f'it takes a callable, and inputs such as {{"x": 0}}, and has got inputs={declared.inputs!r}'
    if not (declared.count is None or callable(declared.count)):
        return f"count={declared.count!r} is no function of the kernel's arguments"
    outputs = declared.outputs if isinstance(declared.outputs, tuple) else [declared.outputs]
    for dim in (*declared.inputs.values(), *(each for each in outputs if not (each in REDUCED or callable(each)))):
        if type(dim) is not int and dim is not ...:
            return f'{dim!r} is no dimension. Give a number or ..., or for an output "sum" or "mean"'
    readers = [each for each in (declared.outputs, declared.count) if callable(each)]
    known = _parameters(kernel)[1]
    for name in (*declared.inputs, *(name for reader in readers for name in names_read_by(reader))):
        if type(name) is not int and name not in known:
            return f"it has no argument {name!r}. Name one of {list(known)}, or in inputs give a position"
    return ""


@lru_cache(1024)
def _of_library(kernel: Any) -> Declaration | None:
    """Our own declaration, if this version of the library's kernel has the arguments that it names."""
    package = f"{kernel.__module__.partition('.')[0]}." if _is_function(kernel) else ""
    declared = OF_LIBRARIES.get(package + _name_of(kernel))
    return None if declared is None or _fault_in(declared, kernel) else declared


def declaration_of(kernel: Any) -> Declaration | None:
    """The declaration of a custom function's class, or of an operator."""
    return _declared.get(kernel if _is_function(kernel) else _name_of(kernel)) or _of_library(kernel)


# In a step


def run_declared(view: View, declared: Declaration, kernel: Any, run: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """``run`` a kernel on each device's rows. Where that cannot be it gets all, and the results are cut alike."""
    view.refuse_recording()
    name = _name_of(kernel)
    names, defaults = _parameters(kernel)
    places: list[str | int] = [*names[: len(args)], *range(len(names), len(args))]
    arguments = defaults | dict(zip([*places, *kwargs], map(inside, [*args, *kwargs.values()])))

    def call_with(own: Arguments, run: Callable[..., Any] = run) -> Any:
        return run(*[own[place] for place in places], **{key: own[key] for key in kwargs})

    def on_all_rows() -> Any:
        return call_with(arguments, lambda *args, **kwargs: run_replicated(view, name, run, args, kwargs))

    inputs = {
        places[key] if type(key) is int and key < len(places) else key: dim for key, dim in declared.inputs.items()
    }
    inputs = {key: dim for key, dim in inputs.items() if isinstance(arguments.get(key), Tensor)}
    outputs = ask(declared.outputs, arguments) if callable(declared.outputs) else declared.outputs
    first = None if outputs is None else _first_input(view, declared, inputs, arguments)
    if first is None or outputs is None:
        return sliced_like(on_all_rows(), list(arguments.values()))

    split, owner = first.split_, first.view_
    dims = {}
    for key, dim in inputs.items():
        x, dim = arguments[key], split.dim if dim is ... else dim
        if -x.ndim <= dim < x.ndim and x.shape[dim] == split.length:  # Otherwise it is broadcast.
            dims[key] = dim % x.ndim
    call = KernelCall(call_with, declared, outputs, dims)
    owner.aliases.catch_up()
    origin = origins.of_call(kernel, list(arguments.values()), {}, owner.names or {})
    own = {
        key: _own_rows(value, split.at(dims[key])) if key in dims else mapped(value, partial(plain, doing=name))
        for key, value in arguments.items()
    }

    def on_own_rows(*_: object) -> Any:
        with attributes_set(view, _LOCAL):
            return split.rows.each(lambda _, own: call.on_rows(own), own)

    kind = declared, owner.is_solo, outputs, *dims.items(), *map(_kind_of, arguments.values())
    if kind not in view.kernels:
        view.kernels[kind] = _checked(view, call, first, own, name, is_ours=declared in OF_LIBRARIES.values())
    written = view.kernels[kind]
    if written is not None and all(_are_own(arguments[each], own[each]) for each in written) and _can_move(own, owner):
        states = rng.states(view.rank.device)
        owner.sums.origin = origin
        for each in written:
            writing(arguments[each])
        columns = run_metered(view, name, on_own_rows, [first, *arguments.values()], {})
        if not rng.has_drawn(states, view.rank.device):
            if owner.operands is not None:
                owner.operands.note(arguments.values(), origin)
            given = {id(own[each]): arguments[each] for each in written}
            results = call.joined(columns, lambda local, dim: _sliced(first, local, dim, given))
            return tree_unflatten(results, call.structure)
        if written:
            raise ConfigurationError(f"{name} writes to its arguments, and has begun to draw. Remove its local_map.")
        rng.set_states(states, view.rank.device)  # It draws in some calls only, as in training.

    results, structure = tree_flatten(on_all_rows())
    for place, result in enumerate(results):
        if type(result) is Tensor and call.output(place) not in REDUCED:
            cut = split.at(call.output(place) % result.ndim)
            results[place] = cut_from(result, cut.cut(result).clone(), cut, owner)
    return tree_unflatten(results, structure)


def _first_input(view: View, declared: Declaration, inputs: dict[Any, Dim], arguments: Arguments) -> Sliced | None:
    """The input whose rows the others follow: one that is sliced as declared, or else the first, cut here."""
    candidates = [
        (x, dim)
        for key, given in inputs.items()
        for x in [arguments[key]]
        for dim in range(x.ndim)
        if x.shape[dim] > 1 and (dim < x.ndim - 1 if given is ... else given in (dim, dim - x.ndim))
    ]
    for x, dim in candidates:
        if type(x) is Sliced and x.split_.dim == dim:
            return x
    for x, dim in candidates[:1]:
        if type(x) is Sliced:
            split = Split(dim, x.view_.rows_of(x.shape[dim]))
            return x.like(part(x, split), split)
        if type(x) is Tensor and view.layer_inputs is not None:
            return view.layer_inputs.cut(declared, x, dim)
    return None


def _are_own(given: Any, local: Any) -> bool:
    return type(given) is Sliced and given.local is local


def _own_rows(x: Tensor, split: Split) -> Any:
    local = part(x, split)
    return local if _are_own(x, local) else local.contiguous()


def _can_move(arguments: Arguments, view: View) -> bool:
    """Whether all of a process's devices can get the tensors. One within an object, such as a layer, stays behind."""
    objects = [each for each in leaves(arguments) if len(set(view.devices)) > 1 and not isinstance(each, Tensor)]
    held = (each for value in objects for each in leaves(getattr(value, "__dict__", {})))
    return not any(isinstance(each, Tensor) for each in held)


def _kind_of(value: Any) -> object:
    """What of an argument may send a kernel another way, and so calls for another check."""
    if isinstance(value, Tensor):
        return value.ndim, torch.is_grad_enabled() and value.requires_grad
    return bool(value) if isinstance(value, int | float) else value is None


def _sliced(first: Sliced, local: Tensor, dim: int | None, written: dict[int, Sliced]) -> Tensor:
    if dim is None:  # A row for each device.
        return first.like(local, Split(0, first.view_.rows_of(len(first.split_.rows.sizes))))
    return written[id(local)] if id(local) in written else first.like(local, first.split_.at(dim % local.ndim))


def _checked(
    view: View, call: KernelCall, first: Sliced, own: Arguments, name: str, *, is_ours: bool
) -> set[Any] | None:
    """Check a declaration. Returns the arguments that the kernel writes to, or None if it needs all rows."""
    owner, tag = first.view_, f"{VIEW} check of {name}"
    saving = own_saving() if is_in_checkpoint() else nullcontext()  # torch.func refuses needless hooks.
    with attributes_set(view, _LOCAL), saving:
        sample = own | _sample(call, first, own, tag)
        try:
            fault, written = call.check(sample)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            fault, written = f"it raises {type(error).__name__}: {error}", None
    fault, written = owner.group.exchange(tag, (fault, written))[0]
    if fault and not is_ours:
        raise ConfigurationError(
            f"The local_map of {name} is wrong: on two parts of the rows in place of one, {fault}. Correct its inputs, "
            "outputs and count. Or remove it, if a result depends on other rows or on their number."
        )
    if (fault or written is None) and len(first.split_.rows.sizes) > 1:
        cause = f"on two parts of the rows, {fault}" if fault else "it draws random numbers, as dropout does"
        message = f"{name} runs on all rows on every device, which changes no result, because {cause}."
        view.notes.warn(f"all rows for {name}", message, IdleDevicesWarning)
    return None if fault else written


def _sample(call: KernelCall, first: Sliced, own: Arguments, tag: str) -> Arguments:
    """Gather a few evenly spaced rows of each argument that is cut."""
    _, rows, outer, inner = split = first.split_
    row = max(math.prod(own[key].shape[:dim] + own[key].shape[dim + 1 :]) for key, dim in call.dims.items())
    count = min(max(_SAMPLE_ELEMENTS // max(row, 1), _FEWEST_ROWS), _MOST_ROWS)
    step = max(1, split.length // count)
    ends = [0, *accumulate(size * outer * inner for size in rows.sizes)]
    picked = Rows(
        [len(range(-start % step, end - start, step)) for start, end in pairwise(ends)], rows.rank, rows.devices
    )
    sample = {}
    for key, dim in call.dims.items():
        local = rows.each(
            lambda own, x: x[-own.start * outer * inner % step :: step], own[key].detach().movedim(dim, 0)
        )
        joined = join_rows(local, Split(0, picked), first.view_.rank, tag).movedim(0, dim)
        sample[key] = joined.contiguous().requires_grad_(own[key].requires_grad)
    return sample
