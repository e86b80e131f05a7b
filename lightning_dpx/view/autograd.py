"""Where autograd passes by ``__torch_function__``: custom functions, and gradients of plain tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.patching import attributes_set
from lightning_dpx.view.collectives import counted_once, sum_over_ranks, with_whole_gradient
from lightning_dpx.view.rules.table import part, plain, rule
from lightning_dpx.view.tensor import Sliced, View
from lightning_dpx.view.whole import run_whole

_TAG = f"{VIEW} autograd.grad"


@contextmanager
def watching_autograd(view: View) -> Iterator[None]:
    # Function.apply calls on to this base class, also where a project has bound `apply` early.
    base: Any = torch.autograd.function._SingleLevelFunction
    base.apply = classmethod(_apply)
    run = partial(_run_backward, view, torch.autograd._engine_run_backward)
    try:
        with attributes_set(torch.autograd, {"_engine_run_backward": run}):
            yield
    finally:
        del base.apply


def _apply(function: Any, /, *args: object, **kwargs: object) -> object:
    """A custom function would work on the rows without a graph, so it gets whole tensors."""
    apply = super(torch.autograd.function._SingleLevelFunction, function).apply
    name = function.__name__
    if name == "_NoopSaveInputs":  # Activation checkpointing only keeps them.
        return apply(*args, **kwargs)
    sliced = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is Sliced]
    if not sliced:
        return _refusing_sliced(name, apply(*args, **kwargs))
    first = sliced[0]
    if first.whole is not None:
        args, kwargs = tree_map_only(Sliced, lambda tensor: tensor.whole, (args, kwargs))
        return apply(*args, **kwargs)
    results = _refusing_sliced(name, run_whole(name, apply, args, kwargs), also_given=sliced)

    def agreed(result: Tensor) -> Tensor:  # Its backward need not be linear.
        return result if type(result) is Sliced else with_whole_gradient(result, first.view_.group, first.tag(name))

    return tree_map_only(Tensor, agreed, results)


def _refusing_sliced(name: str, results: object, also_given: Sequence[Sliced] = ()) -> object:
    for result in results if isinstance(results, tuple) else (results,):
        if type(result) is Sliced and not any(result is given for given in also_given):
            raise ConfigurationError(
                f"The autograd function {name} uses a tensor of the global view that is not among its arguments, which "
                'would cut the graph. Pass it as one, give checkpoint() use_reentrant=False, or pass view="slice".'
            )
    return results


def _run_backward(view: View, run: Callable[..., Any], outputs: Any, seeds: Any, *args: Any, **kwargs: Any) -> object:
    if view.backwards:  # Of a rule, or within another backward: its seeds are each rank's own already.
        return run(outputs, seeds, *args, **kwargs)
    outputs = tuple(plain(each, "backward") for each in outputs)
    seeds = tuple(_seed_of_plain(view, each) for each in seeds)
    keeps_graph, makes_graph, inputs, *rest = args
    with view.running_backward():
        gradients = run(outputs, seeds, keeps_graph, makes_graph, tuple(map(_local, inputs)), *rest, **kwargs)
    return gradients if kwargs["accumulate_grad"] else tuple(_true_gradient(view, each) for each in gradients)


def _seed_of_plain(view: View, seed: Tensor | None) -> Tensor | None:
    return None if seed is None else counted_once(plain(seed, "backward"), view.group)


def _true_gradient(view: View, gradient: Tensor | None) -> Tensor | None:
    """What ``autograd.grad`` gives the user's code must not be this rank's part alone."""
    return None if gradient is None else sum_over_ranks(gradient, view.group, _TAG)


def _local(tensor: Any) -> Any:
    if type(tensor) is not Sliced:
        return tensor
    has_graph_on_whole_only = tensor.whole is not None and not tensor.local.requires_grad
    return tensor.whole if has_graph_on_whole_only else tensor.local


@rule(torch.autograd.grad)
def _grad(func: Any, outputs: Sequence[Any], inputs: Sequence[Any], grad_outputs: Any = None, **how: Any) -> object:
    view = next(each for each in (*outputs, *inputs) if type(each) is Sliced).view_
    if how.get("is_grads_batched"):
        raise ConfigurationError('autograd.grad(is_grads_batched=True) cannot take the global view. Pass view="slice".')
    seeds = grad_outputs if isinstance(grad_outputs, tuple | list) else [grad_outputs] * len(outputs)

    def seed_for(output: Tensor, seed: Tensor | None) -> Tensor | None:
        if type(output) is Sliced and _local(output) is output.local:
            return None if seed is None else part(seed, output.split_)
        return _seed_of_plain(view, torch.ones_like(output) if seed is None and output.numel() == 1 else seed)

    def result_for(tensor: Tensor, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or type(tensor) is not Sliced or _local(tensor) is not tensor.local:
            return _true_gradient(view, gradient)
        return tensor.like(gradient).gathered("autograd.grad") if view.is_settled else tensor.like(gradient)

    seeds = list(map(seed_for, outputs, seeds))
    with view.running_backward():
        gradients = func(list(map(_local, outputs)), list(map(_local, inputs)), seeds, **how)
    return tuple(map(result_for, inputs, gradients))


@rule(Tensor.backward, torch.autograd.backward)
def _backward(func: Any, outputs: Any, *args: object, inputs: Any = None, **kwargs: object) -> None:
    """The gradients of sliced inputs go to their rows."""
    outputs, args, kwargs = tree_map_only(Sliced, partial(plain, doing="backward"), (outputs, args, kwargs))
    func(outputs, *args, inputs=tree_map_only(Sliced, _local, inputs), **kwargs)
