"""Run a custom autograd function's forward and backward under the view, like any other code of the step.

Autograd knows only the local rows, so one function of ours stands in the graph for the user's. It shows the user's
backward the true gradients, since that need not be linear. A function that needs its tensors' memory gets all rows.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx, once_differentiable

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import DPXError, ViewError, is_out_of_memory, view_errors
from lightning_dpx.patching import attributes_set
from lightning_dpx.view import origins, rng
from lightning_dpx.view.arguments import first_of, leaves, mapped
from lightning_dpx.view.collectives import counted_once, sum_over_ranks
from lightning_dpx.view.fallback import run_gathered, sliced_again
from lightning_dpx.view.needs_memory import needs_memory, refusing_extensions
from lightning_dpx.view.parts import Parts, parts_of
from lightning_dpx.view.pending import Pending
from lightning_dpx.view.rules.table import part, plain
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.subclasses import Carrier, inside, with_class_of, without_class
from lightning_dpx.view.view import View

_Run = Callable[[], Any]
_MARKED = ("to_save", "dirty_tensors", "non_differentiable")  # Where the methods of `ctx` leave their tensors.
_ONCE = once_differentiable(print).__code__


def _as_operand(value: Any) -> Any:
    """The tensor that operations get in place of a pending sum, or of a sliced tensor that has been gathered."""
    if type(value) is Pending:
        return value.as_plain()
    x = inside(value)
    return with_class_of(value, x.replica) if type(x) is Sliced and x.stands_for_replica() else value


def as_operands(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(map(_as_operand, args)), {name: _as_operand(value) for name, value in kwargs.items()}


def run_metered(view: View, name: str, kernel: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    return kernel(*args, **kwargs) if view.meter is None else view.meter.run(name, kernel, args, kwargs, is_kernel=True)


def run_replicated(view: View, name: str, kernel: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Run a kernel on all rows, with nothing cut within it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with attributes_set(view, {"may_cut": False}):
            return run_gathered(name, kernel, args, kwargs, is_custom=True)

    return run_metered(view, name, run, list(map(inside, args)), kwargs)


class _Form:
    """How a value lies in autograd's flat lists. It does not keep a sliced tensor alive, which would be gathered."""

    def __init__(self, value: Any) -> None:
        self.subclass = (value.carried_class, vars(value)) if isinstance(value, Carrier) else None
        value = inside(value)
        self.view = value.view_ if type(value) is Sliced else None
        self.width = len(_flat([value]))
        if self.view is not None:
            self.split, self.shape, self.layout, self.origin = value.split_, value.shape, value.layout_, value.origin

    def take(self, flat: Iterator[Any], *, is_gradient: bool = False) -> Any:
        """Make such a value from the next items."""
        own = list(islice(flat, self.width))
        if self.view is None or own[0] is None:
            return own[0]
        devices = self.split.rows.devices
        self.view.sums.origin = self.origin
        sliced = Sliced(Parts(own, devices) if devices else own[0], self.split, self.view)
        sliced.layout_ = None if is_gradient else self.layout
        if is_gradient or self.subclass is None:
            return sliced
        carrier = sliced.as_subclass(self.subclass[0])
        vars(carrier).update(self.subclass[1])
        return carrier

    def true_gradient(self, flat: Iterator[Any], view: View, tag: str) -> Any:
        if self.view is None or self.view.is_solo:  # To the other ranks, a tensor of a solo view is a plain one.
            own = next(flat)
            is_gradient = own is not None and (own.is_floating_point() or own.is_complex())
            flat = iter([sum_over_ranks(own.to_dense(), view.group, tag) if is_gradient else own])
        return self.take(flat, is_gradient=True)

    def own_gradients(self, gradient: Any, view: View) -> Sequence[Any]:
        """What autograd gets on this rank, of a true gradient."""
        if (gradient := without_class(gradient)) is None:
            return [None] * self.width
        if self.view is None or self.view.is_solo:
            return [counted_once(plain(gradient, "a gradient"), view.group)]
        if gradient.shape != self.shape:
            gradient = gradient.sum_to_size(self.shape)
        return parts_of(part(gradient, self.split))


def _flat(values: Sequence[Any]) -> list[Any]:
    return [own for each in map(inside, values) for own in (parts_of(each.local) if type(each) is Sliced else [each])]


def _taken(forms: Sequence[_Form], flat: Sequence[Any]) -> tuple[Any, ...]:
    remaining = iter(flat)
    return tuple(form.take(remaining) for form in forms)


class _Kept(partial[Any]):
    """Stands for a sliced tensor on ``ctx``, between the forward and the backward."""


def _packed(value: Any) -> Any:
    if type(value) is Sliced:
        return _Kept(_taken, [_Form(value)], _flat([value]))
    return tuple(map(_packed, value)) if type(value) is tuple else value


def _unpacked(value: Any) -> Any:
    return value()[0] if type(value) is _Kept else tuple(map(_unpacked, value)) if type(value) is tuple else value


class _Call:
    """One call of a custom function."""

    def __init__(self, view: View, function: Any, *, is_replicated: bool) -> None:
        self._view = view
        self._function = function
        self._is_replicated = is_replicated
        self.has_drawn = False

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        self._inputs = list(map(_Form, args))
        self._origin = origins.of_call(self._function, args, {}, self._view.names or {})
        flat = _UnderView.apply(self, (args, kwargs), *_flat(args))
        # torch returns an input itself only if it is marked as dirty.
        given = {id(_flat([each])[0]): each for each in args if type(inside(each)) is Sliced}
        results = [given.get(id(_flat([each])[0]), each) for each in _taken(self._outputs, flat)]
        return tuple(results) if self._returns_tuple else results[0]

    def forward(self, node: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        view, function = self._view, self._function
        ctx: Any = FunctionCtx()
        needed = iter(node.needs_input_grad[2:])
        ctx.needs_input_grad = tuple(any([*islice(needed, form.width)]) for form in self._inputs)
        with attributes_set(view, {"is_in_function": True}):
            if function.setup_context == Function.setup_context:
                result = function.forward(ctx, *args, **kwargs)
            else:
                result = function.forward(*args, **kwargs)
                function.setup_context(ctx, args, result)
        view.aliases.catch_up()
        self._returns_tuple = isinstance(result, tuple)
        results = list(map(_as_operand, result if self._returns_tuple else [result]))
        saved, dirty, constant = (list(map(_as_operand, vars(ctx).pop(name, ()))) for name in _MARKED)
        node.save_for_backward(*_flat(saved))
        node.mark_dirty(*_flat(dirty))
        node.mark_non_differentiable(*_flat(constant))
        node.set_materialize_grads(vars(ctx).get("materialize_grads", True))
        self._saved = list(map(_Form, saved))
        self._outputs = list(map(_Form, results))
        self._keep(ctx)
        return tuple(_flat(results))

    def _keep(self, ctx: Any) -> None:
        self._attributes = {name: _packed(value) for name, value in vars(ctx).items() if name != "saved_tensors"}

    @property
    def is_once_differentiable(self) -> bool:
        found = inspect.unwrap(self._function.backward, stop=lambda each: getattr(each, "__code__", None) is _ONCE)
        return getattr(found, "__code__", None) is _ONCE

    def backward(self, node: Any, *flat: Any) -> tuple[Any, ...]:
        view, function = self._view, self._function
        remaining = iter(flat)
        tag = f"{VIEW} gradient of {function.__name__}, by {self._origin % 2**32:x}"
        gradients = [form.true_gradient(remaining, view, tag) for form in self._outputs]
        attributes = {name: _unpacked(value) for name, value in self._attributes.items()}
        attributes["saved_tensors"] = _taken(self._saved, node.saved_tensors)
        with attributes_set(view, {"followed_backwards": view.backwards}):
            run = partial(self._run_backward, attributes, gradients)
            replicated = partial(run_replicated, view, function.__name__, self._run_backward, run.args, {})
            if self._is_replicated:
                results = replicated()
            elif self.has_drawn:  # On all rows it would draw other numbers, and so could not repeat its forward's.
                results = run()
            else:
                results = _on_rows_if_possible(view, function, "backward", run.args, run, replicated)
        view.aliases.catch_up()
        results = list(map(_as_operand, results if isinstance(results, tuple) else [results]))
        own = [each for form, result in zip(self._inputs, results) for each in form.own_gradients(result, view)]
        return None, None, *own, *results[len(self._inputs) :]  # torch complains of a wrong count.

    def _run_backward(self, attributes: dict[str, Any], gradients: list[Any]) -> Any:
        function = self._function
        ctx = FunctionCtx()
        vars(ctx).update(attributes)
        backward = function.backward if function.vjp is Function.vjp else function.vjp
        results = backward(ctx, *[gradients] if getattr(function, "boxed_grads_call", False) else gradients)
        self._keep(ctx)
        return results


class _UnderView(Function):
    """Stands in the graph for a custom function. Its tensors are the local ones."""

    @staticmethod
    def forward(node: Any, call: _Call, arguments: Any, *flat: Any) -> tuple[Any, ...]:
        node.call = call
        return call.forward(node, *arguments)

    @staticmethod
    def backward(node: Any, *flat: Any) -> Any:
        call = node.call
        is_refused = torch.is_grad_enabled() and call.is_once_differentiable
        return (once_differentiable(call.backward) if is_refused else call.backward)(node, *flat)


def apply_function(view: View, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """``function.apply``, for a custom function without a declaration."""
    has_setup = function.setup_context != Function.setup_context
    if has_setup or kwargs:
        bound = inspect.signature(function.forward).bind(*[None] * (not has_setup), *args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args[not has_setup :], bound.kwargs

    def replicated() -> Any:
        call = _Call(view, function, is_replicated=True)
        results = run_replicated(view, function.__name__, call.apply, args, kwargs)
        return sliced_like(results, args)

    def on_rows() -> Any:
        call = _Call(view, function, is_replicated=False)
        before = rng.states(view.rank.device)
        results = call.apply(*args, **kwargs)
        call.has_drawn = rng.has_drawn(before, view.rank.device)
        return results

    view.aliases.catch_up()
    if not view.may_cut or needs_memory(function):
        return replicated()
    return _on_rows_if_possible(view, function, "forward", args, on_rows, replicated)


def sliced_like(results: Any, args: Sequence[Any]) -> Any:
    """Cut those results of a kernel that have the shape of its first sliced argument."""
    first = first_of(Sliced, args)
    if first is None:
        return results
    return mapped(results, lambda each: sliced_again(each, first) if type(each) is Tensor else each)


def _on_rows_if_possible(
    view: View, function: Any, method: str, args: Sequence[Any], on_rows: _Run, replicated: _Run
) -> Any:
    """Call ``on_rows``. If the view fails it before it has changed a tensor, call ``replicated`` from now on."""
    key = function, method, view.is_replicated  # In a replicated view, only some ranks may find it out.
    if key in view.kernels:
        return replicated()
    tensors = [each for each in _flat(leaves(args)) if isinstance(each, Tensor) and not each.is_inference()]
    changes = view.accumulations, [each._version for each in tensors]
    states = rng.states(view.rank.device)
    errors = view_errors.get()
    earlier = len(errors or ())
    passed = "on rows", *key, torch.is_grad_enabled()
    try:
        with nullcontext() if passed in view.kernels else refusing_extensions():
            results = on_rows()
        view.kernels[passed] = None
        return results
    except RuntimeError as error:
        is_final = type(error) is not ViewError and (isinstance(error, DPXError) or is_out_of_memory(error))
        if is_final or changes != (view.accumulations, [each._version for each in tensors]):
            raise
        cause = str(getattr(error, "cause", error)).partition(". ")[0].rstrip(".")
        if errors:
            del errors[earlier:]
        rng.set_states(states, view.rank.device)
        results = replicated()
    view.kernels[key] = None
    view.notes.warn(
        f"{method} of {function.__name__}",
        f"{function.__name__}.{method} has failed on a device's rows ({cause}), and so runs on all rows. This once it "
        "has begun twice, so a counter or a list that it had changed by then is one ahead. Declare how it maps rows, "
        "with lightning_dpx.local_map.",
    )
    return results
