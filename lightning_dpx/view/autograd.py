"""Follow the parts of autograd that pass ``__torch_function__`` by: custom functions, hooks and own backwards."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction, Function
from torch.nn import Module
from torch.utils.hooks import BackwardHook

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import ViewError
from lightning_dpx.patching import Replaced
from lightning_dpx.shards import is_shard
from lightning_dpx.view import gradients
from lightning_dpx.view.arguments import first_of, mapped
from lightning_dpx.view.collectives import (
    as_complete,
    as_partial,
    complete_gradient_edge,
    counted_once,
)
from lightning_dpx.view.fallback import replica_of
from lightning_dpx.view.following import current, following, is_followed
from lightning_dpx.view.functions import apply_function, as_operands, run_replicated
from lightning_dpx.view.gradients import is_on_rows, true_gradient, with_true_gradients
from lightning_dpx.view.local_map import declaration_of, run_declared
from lightning_dpx.view.parts import Parts, parts_of
from lightning_dpx.view.pending import Pending, with_plain
from lightning_dpx.view.rules.attributes import DATA
from lightning_dpx.view.rules.table import RULES, only_sliced, part, plain, rule
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.subclasses import inside, without_class
from lightning_dpx.view.view import View

_TAG = f"{VIEW} autograd.grad"
_FUNCTION: Any = torch.autograd.function._SingleLevelFunction
_PASS_TENSORS_ON = ("_NoopSaveInputs", "BackwardHookFunction")  # torch's own, for checkpoints and modules' hooks.
_APPLY_ON_TENSORS = BackwardHook._apply_on_tensors
_WARN_OF_OLD_HOOK = Module._maybe_warn_non_full_backward_hook


@contextmanager
def watching_autograd(of_step: Callable[[], View | None]) -> Iterator[None]:
    """Replace torch's entry points to autograd with ones that know the view of the step under way."""
    entries: dict[tuple[object, str], object] = {
        (torch.autograd, "_engine_run_backward"): partial(_run_backward, torch.autograd._engine_run_backward),
        (Tensor, "register_hook"): lambda tensor, hook: gradients.register_hook(current(), tensor, hook),
        (Tensor, "retain_grad"): lambda tensor: gradients.retain_grad(current(), tensor),
        (Tensor, "data"): DATA,
        (BackwardHook, "_apply_on_tensors"): lambda *args: _pass_module_hooks(current(), *args),
        (Module, "_maybe_warn_non_full_backward_hook"): lambda *args: _refuse_old_hook(current(), *args),
    }
    if isinstance(vars(Function)["apply"], classmethod):
        # It calls on to this base class, also where a project has bound `apply` early.
        entries[_FUNCTION, "apply"] = classmethod(_apply)
    else:  # From torch 2.14 on it is written in C, and one that was bound early can only be noticed.
        entries[Function, "apply"] = classmethod(_apply)
        entries[BackwardCFunction, "__init__"] = lambda node: _refuse_unwatched(current(), node)
    with following(of_step), Replaced(entries):
        yield


def start_of_backward(loss: Tensor, view: View) -> Tensor:
    """Return the tensor from which the step's backward starts, with a gradient of 1 on every rank."""
    if type(loss) is Pending and loss.plain is None:
        view.start = loss.known()
    else:
        loss = without_class(with_plain(loss))  # A subclass would turn the view off in the backward.
        view.start = as_complete(_replica_if_sliced(loss), view.group, f"{VIEW} loss")
    return view.start


# Custom functions


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> object:
    """``Function.apply``. torch's own would let a body work on the rows without a graph."""
    apply = super(_FUNCTION, function).apply
    view = current()
    if view is not None:
        view.refuse_recording()
    if function.__module__.startswith("lightning_dpx.") or function.__name__ in _PASS_TENSORS_ON:
        return apply(*args, **kwargs)
    args = tuple(each.unsharded() if is_shard(each) else each for each in args)  # A kernel needs their memory.
    if view is None:
        return apply(*args, **kwargs)
    args, kwargs = as_operands(args, kwargs)
    is_compiled_graph = function.__module__.startswith("torch._functorch.")  # It has only plain tensors.
    if is_compiled_graph or not is_followed(view, args, kwargs):
        return apply(*args, **kwargs)
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return run_replicated(view, function.__name__, apply, args, kwargs)  # With its own `vmap` and `jvp`.
    if view.may_cut and (declared := declaration_of(function)):
        return run_declared(view, declared, function, partial(_apply, function), args, kwargs)
    return apply_function(view, function, args, kwargs)


def _refuse_unwatched(view: View | None, node: object) -> None:
    """Refuse a custom function whose ``apply`` has passed ours by. Each ``apply`` makes a node first."""
    is_ours = sys._getframe(2).f_globals.get("__name__", "").startswith("lightning_dpx.")
    if view is not None and not (is_ours or view.is_closed):
        name = type(node).__name__.removesuffix("Backward")
        raise ViewError(
            f"{name}.apply was bound before the run, and would cut the graph. Call it as {name}.apply(...)."
        )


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


def _run_backward(run: Callable[..., Any], outputs: Any, seeds: Any, *args: Any, **kwargs: Any) -> object:
    view = current()
    if view is None or view.is_closed or view.is_in_engine:  # Then the seeds are each rank's own already.
        return run(*mapped((outputs, seeds, *args), _replica_if_sliced), **kwargs)
    view.aliases.catch_up()
    outputs, seeds = _own_starts(view, with_plain(outputs), seeds)
    keeps_graph, makes_graph, inputs, *rest = args
    accumulates = kwargs["accumulate_grad"]
    known = tuple(_locals(inputs) if accumulates else _inputs_of_grad(inputs))
    if accumulates:
        view.accumulations += 1
        gradients.exchange_held_gradients(view, inputs)
    with with_true_gradients(view, outputs):
        found = run(outputs, seeds, keeps_graph, makes_graph, known, *rest, **kwargs)
    return found if accumulates else tuple(_result_of_grad(view, *each) for each in zip(inputs, found))


def _replica_if_sliced(value: Any) -> Any:
    if type(value) is not Sliced:
        return value
    with torch.enable_grad():  # A backward may start from it, within another.
        return replica_of(value)


def _own_starts(view: View, outputs: Sequence[Any], seeds: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The tensors from which this rank's backward starts, and their gradients, from the true ones."""
    starts: list[tuple[Any, Any]] = []
    for output, seed in zip(map(inside, outputs), map(inside, with_plain(seeds)), strict=True):
        if is_on_rows(output) and output.view_.group is view.group:
            starts += zip(parts_of(output.local), parts_of(part(seed, output.split_)))
        else:
            own = None if seed is None else counted_once(plain(seed, "backward"), view.group)
            starts.append((_replica_if_sliced(output), own))
    return tuple(output for output, _ in starts), tuple(seed for _, seed in starts)


def _inputs_of_grad(inputs: Sequence[Any]) -> list[Any]:
    for tensor in inputs:
        if type(tensor) is Sliced:
            gradients.check_observable(tensor)
            gradients.check_graph(tensor.view_)
    return [complete_gradient_edge(each) or each for each in _locals(inputs)]


def _result_of_grad(view: View, tensor: Any, gradient: Tensor | None) -> Tensor | None:
    """Turn this rank's partial gradient of a plain tensor into what ``autograd.grad`` returns."""
    (known,) = _locals([tensor])
    is_summed = isinstance(known, Tensor) and known.is_leaf and view.leaves.get(id(known), True)  # By a hook.
    if gradient is None or is_summed:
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
    view.aliases.catch_up()
    starts, seeds = _own_starts(view, outputs, _seeds_of(outputs, grad_outputs))
    known = _inputs_of_grad(inputs)
    with with_true_gradients(view, starts):
        found = iter(func(starts, known, seeds, **how))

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
def _backward(func: Any, outputs: Any, *, create_graph: bool, retain_graph: Any, inputs: Any, **seeds: Any) -> None:
    """Hand sliced tensors on to ``_run_backward``, which starts from their rows."""
    outputs = _as_tuple(outputs)
    (given,) = seeds.values()  # The two functions name it differently.
    keeps_graph = create_graph if retain_graph is None else retain_graph
    arguments = outputs, _seeds_of(outputs, given), keeps_graph, create_graph, _as_tuple(inputs)
    torch.autograd._engine_run_backward(*arguments, allow_unreachable=True, accumulate_grad=True)


def _as_tuple(tensors: Any) -> tuple[Any, ...]:
    if isinstance(tensors, Tensor):
        return (tensors,)
    return tuple(tensors.values() if isinstance(tensors, Mapping) else tensors or ())


def _seeds_of(outputs: Sequence[Any], given: Any) -> tuple[Any, ...]:
    pairs = list(zip(outputs, _as_tuple(given) or [None] * len(outputs), strict=True))
    for output, seed in pairs:
        if seed is None and output.numel() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        if seed is not None and seed.shape != output.shape:
            raise RuntimeError(f"Mismatch in shape: a gradient has {seed.shape}, and its output {output.shape}.")
    return tuple(torch.ones_like(output) if seed is None else seed for output, seed in pairs)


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


# The functions with a rule above. They need the rows' graph, also in a replicated view, and may run the user's hooks.
OF_AUTOGRAD = frozenset(func for func, own in RULES.items() if own.__module__ == __name__)
