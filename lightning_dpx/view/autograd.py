"""Follow the parts of autograd that pass ``__torch_function__`` by: custom functions, hooks and own backwards."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function
from torch.nn import Module
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import BackwardHook

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import ViewError
from lightning_dpx.patching import attributes_set
from lightning_dpx.view import gradients, origins
from lightning_dpx.view.arguments import first_of
from lightning_dpx.view.collectives import (
    as_complete,
    as_partial,
    complete_gradient_edge,
    counted_once,
    with_complete_gradient,
)
from lightning_dpx.view.fallback import replica_of, run_gathered, sliced_again, with_replicas
from lightning_dpx.view.gradients import is_on_rows, true_gradient, with_true_gradients
from lightning_dpx.view.parts import Parts, parts_of
from lightning_dpx.view.pending import Pending, with_plain
from lightning_dpx.view.rules.attributes import DATA
from lightning_dpx.view.rules.table import only_sliced, part, plain, rule
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.subclasses import without_class
from lightning_dpx.view.view import View

_TAG = f"{VIEW} autograd.grad"
_FUNCTION: Any = torch.autograd.function._SingleLevelFunction
_APPLY_ON_TENSORS = BackwardHook._apply_on_tensors
_WARN_OF_OLD_HOOK = Module._maybe_warn_non_full_backward_hook

CurrentView = Callable[[], View | None]


@contextmanager
def watching_autograd(current: CurrentView) -> Iterator[None]:
    """Replace torch's entry points to autograd with ones that know the ``current`` view."""
    run = partial(_run_backward, current, torch.autograd._engine_run_backward)
    apply: Any = classmethod(partial(_apply, current))
    with ExitStack() as stack:
        stack.enter_context(attributes_set(torch.autograd, {"_engine_run_backward": run}))
        _replace(stack, Tensor, "register_hook", lambda tensor, hook: gradients.register_hook(current(), tensor, hook))
        _replace(stack, Tensor, "retain_grad", lambda tensor: gradients.retain_grad(current(), tensor))
        _replace(stack, Tensor, "data", DATA)
        _replace(stack, BackwardHook, "_apply_on_tensors", lambda *args: _pass_module_hooks(current(), *args))
        _replace(stack, Module, "_maybe_warn_non_full_backward_hook", lambda *args: _refuse_old_hook(current(), *args))
        if isinstance(vars(Function)["apply"], classmethod):
            # It calls on to this base class, also where a project has bound `apply` early.
            _replace(stack, _FUNCTION, "apply", apply)
        else:  # From torch 2.14 on it is written in C, and one that was bound early can only be noticed.
            _replace(stack, Function, "apply", apply)
            _replace(stack, BackwardCFunction, "__init__", lambda node: _refuse_unwatched(current(), node))
        yield


def _replace(stack: ExitStack, owner: type, name: str, value: object) -> None:
    if name in vars(owner):
        stack.callback(setattr, owner, name, vars(owner)[name])
    else:
        stack.callback(delattr, owner, name)
    setattr(owner, name, value)


def start_of_backward(loss: Tensor, view: View) -> Tensor:
    """Return the tensor from which the step's backward starts, with a gradient of 1 on every rank."""
    if type(loss) is Pending and loss.plain is None:
        view.start = loss.known()
    else:
        loss = without_class(with_plain(loss))  # A subclass would turn the view off in the backward.
        view.start = as_complete(replica_of(loss) if type(loss) is Sliced else loss, view.group, f"{VIEW} loss")
    return view.start


# Custom functions


def _apply(current: CurrentView, function: Any, /, *args: Any, **kwargs: Any) -> object:
    """Run a custom function on gathered tensors. On sliced ones it would work on the rows without a graph."""
    apply = super(_FUNCTION, function).apply
    name = function.__name__
    view = current()
    is_ours = function.__module__.startswith("lightning_dpx.")
    if view is None or is_ours or name == "_NoopSaveInputs":  # The last only keeps its arguments.
        return apply(*args, **kwargs)
    run = partial(_apply_replicated, function, apply)
    view.replicated_calls += 1
    try:
        return run(*args, **kwargs) if view.run_kernel is None else view.run_kernel(name, run, args, kwargs)
    finally:
        view.replicated_calls -= 1


def _apply_replicated(function: Any, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    name = function.__name__
    args, kwargs = with_plain(with_replicas(args, kwargs) or (args, kwargs))
    first = first_of(Sliced, (args, kwargs))
    if first is None:
        return _checked(name, apply(*args, **kwargs), args)
    view = first.view_
    view.aliases.catch_up()
    if view.names is not None:
        view.sums.origin = origins.of_call(function, args, kwargs, view.names)

    def agreed(result: Tensor) -> Tensor:  # Its backward need not be linear.
        if type(result) is Sliced:
            return result
        return sliced_again(with_complete_gradient(result, first.view_.group, first.tag(name)), first)

    return tree_map_only(Tensor, agreed, _checked(name, run_gathered(name, apply, args, kwargs, is_custom=True), args))


def _refuse_unwatched(view: View | None, node: object) -> None:
    """Refuse a custom function whose ``apply`` has passed ours by. Each ``apply`` makes a node first."""
    is_ours = sys._getframe(2).f_globals.get("__name__", "").startswith("lightning_dpx.")
    if view is not None and not (is_ours or view.is_closed):
        name = type(node).__name__.removesuffix("Backward")
        raise ViewError(
            f"{name}.apply was bound before the run, and would cut the graph. Call it as {name}.apply(...)."
        )


def _checked(name: str, results: object, given: Sequence[object]) -> object:
    for result in results if isinstance(results, tuple) else (results,):
        if type(result) in (Sliced, Pending) and not any(result is each for each in given):
            raise ViewError(
                f"The autograd function {name} uses a tensor of the batch that is not among its arguments, which would "
                "cut the graph. Pass it as one, or give checkpoint() use_reentrant=False."
            )
    return results


# Hooks of modules


def _pass_module_hooks(view: View | None, owner: BackwardHook, attach: Callable[[Any], None], args: object) -> object:
    run = partial(_APPLY_ON_TENSORS, owner)
    if view is None or view.is_closed:
        return run(attach, args)
    return gradients.pass_module_hooks(view, run, attach, args)


def _refuse_old_hook(view: View | None, module: Module, *args: Any) -> None:
    """Refuse a hook from ``register_backward_hook``, which torch has just put on one node of the local graph."""
    if view is not None and not view.is_closed:
        raise ViewError(
            f"{type(module).__name__} has a hook from register_backward_hook, which would see one device's rows. Use "
            "register_full_backward_hook."
        )
    _WARN_OF_OLD_HOOK(module, *args)


# Backwards of the user's own


def _run_backward(
    current: CurrentView, run: Callable[..., Any], outputs: Any, seeds: Any, *args: Any, **kwargs: Any
) -> object:
    view = current()
    if view is None or view.is_closed or view.backwards:  # Then the seeds are each rank's own already.
        return run(outputs, seeds, *args, **kwargs)
    outputs = tuple(plain(each, "backward") for each in with_plain(outputs))
    seeds = tuple(_seed_of_plain(view, each) for each in with_plain(seeds))
    keeps_graph, makes_graph, inputs, *rest = args
    accumulates = kwargs["accumulate_grad"]
    known = tuple(_locals(inputs) if accumulates else _inputs_of_grad(inputs))
    if accumulates:
        gradients.exchange_held_gradients(view, inputs)
    with with_true_gradients(view, outputs):
        found = run(outputs, seeds, keeps_graph, makes_graph, known, *rest, **kwargs)
    return found if accumulates else tuple(_result_of_grad(view, *each) for each in zip(inputs, found))


def _seed_of_plain(view: View, seed: Tensor | None) -> Tensor | None:
    return None if seed is None else counted_once(plain(seed, "backward"), view.group)


def _inputs_of_grad(inputs: Sequence[Any]) -> list[Any]:
    for tensor in inputs:
        if type(tensor) is Sliced:
            gradients.check_observable(tensor)
            gradients.check_graph(tensor.view_)
    return [complete_gradient_edge(each) or each for each in _locals(inputs)]


def _result_of_grad(view: View, tensor: Any, gradient: Tensor | None) -> Tensor | None:
    """Turn this rank's partial gradient of a plain tensor into what ``autograd.grad`` returns."""
    (known,) = _locals([tensor])
    if gradient is None or (isinstance(known, Tensor) and known.is_leaf):  # A hook has summed it.
        return gradient
    return as_partial(gradient, view.group, _TAG) if complete_gradient_edge(known) else true_gradient(view, gradient)


def _locals(tensors: Sequence[Any]) -> list[Any]:
    """List the tensors that autograd knows these by. Each of a process's devices has one of its own."""
    known: list[Any] = []
    for tensor in tensors:
        if is_on_rows(tensor):
            known += parts_of(tensor.local)
        else:
            known.append(tensor.replica if type(tensor) is Sliced else tensor)
    return known


@rule(torch.autograd.grad)
def _grad(func: Any, outputs: Sequence[Any], inputs: Sequence[Any], grad_outputs: Any = None, **how: Any) -> object:
    view = first_of(Sliced, (outputs, inputs)).view_
    if how.get("is_grads_batched"):
        raise ViewError("autograd.grad(is_grads_batched=True) has no rule.")
    given = grad_outputs if isinstance(grad_outputs, tuple | list) else [grad_outputs] * len(outputs)
    seeds: list[Tensor | None] = []
    for output, seed in zip(outputs, with_plain(given)):
        if not is_on_rows(output):
            seeds.append(
                _seed_of_plain(view, torch.ones_like(output) if seed is None and output.numel() == 1 else seed)
            )
        elif seed is None:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        else:
            seeds += parts_of(part(seed, output.split_))
    view.aliases.catch_up()
    known = _inputs_of_grad(inputs)
    with with_true_gradients(view, _locals(outputs)):
        found = iter(func(_locals(outputs), known, seeds, **how))

    def result_for(tensor: Any) -> Tensor | None:
        if not is_on_rows(tensor):
            return _result_of_grad(view, tensor, next(found))
        own = [next(found) for _ in parts_of(tensor.local)]
        if own[0] is None:
            return None
        result = tensor.like(Parts(own, tensor.local.devices) if type(tensor.local) is Parts else own[0])
        return result.gathered("autograd.grad") if tensor.replica is not None else result

    return tuple(map(result_for, inputs))


@rule(Tensor.backward, torch.autograd.backward)
def _backward(func: Any, outputs: Any, *args: object, inputs: Any = None, **kwargs: object) -> None:
    """Run a backward from gathered outputs. The gradients of sliced inputs go to their rows."""
    outputs, args, kwargs = tree_map_only(Sliced, replica_of, (outputs, args, kwargs))
    if inputs is not None:
        inputs = _locals([inputs] if isinstance(inputs, Tensor) else inputs)
    func(outputs, *args, inputs=inputs, **kwargs)


@rule("grad")
def _get_gradient(func: Any, x: Sliced) -> Tensor | None:
    if x.replica is not None:
        return x.replica_gradient()
    gradient = x.local.grad
    return None if gradient is None else x.like(gradient)


@rule(Tensor.grad.__set__)  # type: ignore[union-attr]
def _set_gradient(func: Any, x: Sliced, value: Tensor | None) -> None:
    x = only_sliced(x)
    if x.replica is None:
        x.local.grad = None if value is None else part(value, x.split_).clone()
    elif x.keeps_gradient:
        x.gradient = replica_of(value) if type(value) is Sliced else value
    else:
        x.replica.grad = replica_of(value) if type(value) is Sliced else value
