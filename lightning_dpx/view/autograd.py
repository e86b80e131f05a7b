"""Where autograd passes by ``__torch_function__``: custom functions, and gradients of plain tensors."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function
from torch.utils._pytree import tree_map_only

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import ViewError
from lightning_dpx.patching import attributes_set
from lightning_dpx.view.arguments import first_of
from lightning_dpx.view.collectives import counted_once, plain_as_whole, sum_over_ranks, with_whole_gradient
from lightning_dpx.view.parts import Parts, parts_of
from lightning_dpx.view.pending import Pending, with_plain
from lightning_dpx.view.rules.table import part, plain, rule
from lightning_dpx.view.tensor import Sliced, View
from lightning_dpx.view.whole import run_settled, run_whole, sliced_again

_TAG = f"{VIEW} autograd.grad"
_FUNCTION: Any = torch.autograd.function._SingleLevelFunction
_REGISTER_HOOK = Tensor.register_hook

CurrentView = Callable[[], View | None]


@contextmanager
def watching_autograd(current: CurrentView) -> Iterator[None]:
    run = partial(_run_backward, current, torch.autograd._engine_run_backward)
    with ExitStack() as stack:
        stack.enter_context(attributes_set(torch.autograd, {"_engine_run_backward": run}))
        _replace(stack, Tensor, "register_hook", lambda tensor, hook: _register_hook(current(), tensor, hook))
        if isinstance(vars(Function)["apply"], classmethod):
            # It calls on to this base class, also where a project has bound `apply` early.
            _replace(stack, _FUNCTION, "apply", classmethod(_apply))
        else:  # From torch 2.14 on it is written in C, and one that was bound early can only be noticed.
            _replace(stack, Function, "apply", classmethod(_apply))
            _replace(stack, BackwardCFunction, "__init__", lambda node: _refuse_unwatched(current(), node))
        yield


def _replace(stack: ExitStack, owner: type, name: str, value: object) -> None:
    if name in vars(owner):
        stack.callback(setattr, owner, name, vars(owner)[name])
    else:
        stack.callback(delattr, owner, name)
    setattr(owner, name, value)


def start_of_backward(loss: Tensor, view: View) -> Tensor:
    """The loss, for a backward that starts from 1 on every rank."""
    if type(loss) is Pending and loss.plain is None:
        return loss.known()
    return plain_as_whole(plain(with_plain(loss), "the loss"), view.group, f"{VIEW} loss")


# Custom functions


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> object:
    """A custom function would work on the rows without a graph, so it gets whole tensors."""
    apply = super(_FUNCTION, function).apply
    name = function.__name__
    if name == "_NoopSaveInputs" or function.__module__.startswith("lightning_dpx."):  # The first only keeps them.
        return apply(*args, **kwargs)
    args, kwargs = with_plain((args, kwargs))
    first = first_of(Sliced, (args, kwargs))
    if first is None:
        return _checked(name, apply(*args, **kwargs), args)
    if first.whole is not None:
        return run_settled(apply, args, kwargs)

    def agreed(result: Tensor) -> Tensor:  # Its backward need not be linear.
        if type(result) is Sliced:
            return result
        return sliced_again(with_whole_gradient(result, first.view_.group, first.tag(name)), first)

    return tree_map_only(Tensor, agreed, _checked(name, run_whole(name, apply, args, kwargs, stays_whole=True), args))


def _refuse_unwatched(view: View | None, node: object) -> None:
    """Each ``apply`` makes a node first."""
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


# Hooks


def _add_hook(tensor: Tensor, hook: Callable[[Tensor], Any]) -> object:
    with torch._C.DisableTorchFunction():  # Under a mode, torch's method would call ours again.
        return _REGISTER_HOOK(tensor, hook)


def _register_hook(view: View | None, tensor: Tensor, hook: Callable[[Tensor], Any]) -> object:
    if type(tensor) is Sliced:
        return _hook_on_rows(tensor, hook) if tensor.whole is None else _register_hook(view, tensor.whole, hook)
    if type(tensor) is Pending:
        if tensor.plain is None:
            return _add_hook(tensor.known(), hook)
        tensor = tensor.plain
    # After settling, only some ranks may come here. A parameter's hook lasts longer than the view.
    if view is None or view.group.size == 1 or view.is_settled or view.is_closed or tensor.is_leaf:
        return _add_hook(tensor, hook)
    return _add_hook(tensor, partial(on_true_gradient, view, hook))


def on_true_gradient(view: View, hook: Callable[[Tensor], Any], gradient: Tensor) -> Tensor:
    """Run a hook of a plain tensor, which need not be linear."""
    total = sum_over_ranks(gradient, view.group, f"{VIEW} gradient for a hook, {list(gradient.shape)}")
    changed = hook(total)
    return counted_once(total if changed is None else changed, view.group)


def _hook_on_rows(x: Sliced, hook: Callable[[Tensor], Any]) -> object:
    split = x.split_
    view = x.view_  # The hook must not keep `x` alive.
    view.has_hooks = True

    def on_rows(gradient: Tensor) -> Tensor | None:
        changed = hook(Sliced(gradient, split, view))
        return None if changed is None else part(with_plain(changed), split)

    def on_parts(gradients: Sequence[Any]) -> None:
        if hook(Sliced(Parts(gradients, split.rows.devices), split, view)) is not None:
            raise ViewError("A hook changes a gradient, whose rows the other devices have already passed on.")

    if type(x.local) is Parts:
        return torch.autograd.graph.register_multi_grad_hook(x.local.parts, on_parts)
    return _add_hook(x.local, on_rows)


# Backwards of the user's own


def _run_backward(
    current: CurrentView, run: Callable[..., Any], outputs: Any, seeds: Any, *args: Any, **kwargs: Any
) -> object:
    view = current()
    if (
        view is None or view.is_closed or view.backwards
    ):  # Ours, or within another backward: its seeds are each rank's own already.
        return run(outputs, seeds, *args, **kwargs)
    outputs = tuple(plain(each, "backward") for each in with_plain(outputs))
    seeds = tuple(_seed_of_plain(view, each) for each in with_plain(seeds))
    keeps_graph, makes_graph, inputs, *rest = args
    with view.running_backward():
        gradients = run(outputs, seeds, keeps_graph, makes_graph, tuple(_locals(inputs)), *rest, **kwargs)
    return gradients if kwargs["accumulate_grad"] else tuple(_true_gradient(view, each) for each in gradients)


def _seed_of_plain(view: View, seed: Tensor | None) -> Tensor | None:
    return None if seed is None else counted_once(plain(seed, "backward"), view.group)


def _true_gradient(view: View, gradient: Tensor | None) -> Tensor | None:
    """What ``autograd.grad`` gives the user's code must not be this rank's part alone."""
    return None if gradient is None else sum_over_ranks(gradient, view.group, _TAG)


def _has_graph_on_rows(tensor: object) -> bool:
    return type(tensor) is Sliced and (tensor.whole is None or tensor.local.requires_grad)


def _locals(tensors: Sequence[Any]) -> list[Any]:
    """What autograd knows these tensors by. Each of a process's devices has one of its own."""
    known: list[Any] = []
    for tensor in tensors:
        if _has_graph_on_rows(tensor):
            known += parts_of(tensor.local)
        else:
            known.append(tensor.whole if type(tensor) is Sliced else tensor)
    return known


@rule(torch.autograd.grad)
def _grad(func: Any, outputs: Sequence[Any], inputs: Sequence[Any], grad_outputs: Any = None, **how: Any) -> object:
    view = first_of(Sliced, (outputs, inputs)).view_
    if how.get("is_grads_batched"):
        raise ViewError("autograd.grad(is_grads_batched=True) has no rule.")
    given = grad_outputs if isinstance(grad_outputs, tuple | list) else [grad_outputs] * len(outputs)
    seeds: list[Tensor | None] = []
    for output, seed in zip(outputs, with_plain(given)):
        if not _has_graph_on_rows(output):
            seeds.append(
                _seed_of_plain(view, torch.ones_like(output) if seed is None and output.numel() == 1 else seed)
            )
        elif seed is None:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        else:
            seeds += parts_of(part(seed, output.split_))
    with view.running_backward():
        gradients = iter(func(_locals(outputs), _locals(inputs), seeds, **how))

    def result_for(tensor: Any) -> Tensor | None:
        if not _has_graph_on_rows(tensor):
            return _true_gradient(view, next(gradients))
        own = [next(gradients) for _ in parts_of(tensor.local)]
        if own[0] is None:
            return None
        result = tensor.like(Parts(own, tensor.local.devices) if type(tensor.local) is Parts else own[0])
        return result.gathered("autograd.grad") if view.is_settled else result

    return tuple(map(result_for, inputs))


@rule(Tensor.backward, torch.autograd.backward)
def _backward(func: Any, outputs: Any, *args: object, inputs: Any = None, **kwargs: object) -> None:
    """The gradients of sliced inputs go to their rows."""
    outputs, args, kwargs = tree_map_only(Sliced, partial(plain, doing="backward"), (outputs, args, kwargs))
    if inputs is not None:
        inputs = _locals([inputs] if isinstance(inputs, Tensor) else inputs)
    func(outputs, *args, inputs=inputs, **kwargs)
