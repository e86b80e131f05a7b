"""Give the user's hooks and ``.grad`` the true gradient, where autograd has only this rank's rows or term."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import ViewError
from lightning_dpx.parallel.hooks import hooks_replaced
from lightning_dpx.patching import attributes_set
from lightning_dpx.shards import is_shard
from lightning_dpx.view.collectives import counted_once, sum_over_ranks
from lightning_dpx.view.parts import Parts, parts_of
from lightning_dpx.view.pending import Pending, with_plain
from lightning_dpx.view.rules.table import HOLDS_ROWS, part
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.view import View

Hook = Callable[[Tensor], Any]

_REGISTER_HOOK = Tensor.register_hook
_RETAIN_GRAD = Tensor.retain_grad
_ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def true_gradient(view: View, gradient: Tensor) -> Tensor:
    """Sum a plain tensor's partial gradient over the ranks."""
    return sum_over_ranks(gradient.to_dense(), view.group, f"{VIEW} gradient, {list(gradient.shape)}")


def is_on_rows(tensor: object) -> bool:
    """Whether this is a sliced tensor whose rows have its graph. After a gather, a write can end that."""
    if type(tensor) is not Sliced:
        return False
    replica = tensor.replica
    return replica is None or (tensor.node is not None and replica.grad_fn is tensor.node)


def check_observable(x: Sliced) -> None:
    """Refuse to tell a gradient of which a part passes this tensor by."""
    if x.has_aliases and x.requires_grad and not is_on_rows(x):
        raise ViewError(
            "The step asks for the gradient of a tensor that was gathered together with its aliases. Ask before the "
            "step reads its rank, or for the gradient of a clone()."
        )


def check_graph(view: View) -> None:
    """Refuse to tell gradients after a write that has taken the graph past the rows."""
    if view.aliases.has_bypassed_rows:
        raise ViewError(
            "The step asks for gradients of the batch's tensors, and writes to a view across the batch, as in "
            "x[0].mul_(2). Assign with x[0] = ... in its place."
        )


# Hooks and retained gradients


def _add_hook(tensor: Tensor, hook: Hook) -> Any:
    with torch._C.DisableTorchFunction():  # Under a mode, torch's method would call ours again.
        return _REGISTER_HOOK(tensor, hook)


def _as_plain_if_solo(value: Any) -> Any:
    """To the other ranks, a tensor of a view of one device is a plain one, and so its gradient is partial."""
    if type(value) is not Sliced or not value.view_.is_solo:
        return value
    return value.local if value.replica is None else value.replica


def _observed(view: View | None, tensor: Tensor) -> tuple[Tensor, View | None]:
    """Return the tensor to put a hook on, and the view over whose ranks its gradient then has to be summed."""
    if view is not None and view.is_replicated:
        view.late_hooks += 1
    tensor = _as_plain_if_solo(tensor)
    if type(tensor) is Sliced:
        check_observable(tensor)
        if is_on_rows(tensor) and not (tensor.view_.is_closed and tensor.replica is not None):
            tensor.view_.has_hooks = True
            return tensor, None
        assert tensor.replica is not None
        tensor = tensor.replica
    if type(tensor) is Pending:
        if (complete := tensor.with_complete_gradient()) is not None:
            return complete, None
        tensor = tensor.as_plain()
    # A leaf lasts longer than the view, and so is seen to in each backward.
    return tensor, None if view is None or view.group.size == 1 or view.is_closed or tensor.is_leaf else view


def register_hook(view: View | None, tensor: Tensor, hook: Hook) -> object:
    """``Tensor.register_hook``, with a hook that gets the true gradient."""
    tensor, view = _observed(view, tensor)
    if type(tensor) is Sliced:
        return _hook_on_rows(tensor, hook)
    return _add_hook(tensor, hook if view is None else partial(_on_true_gradient, view, hook))


def retain_grad(view: View | None, tensor: Tensor) -> None:
    """``Tensor.retain_grad``, with a ``.grad`` that is the true gradient."""
    given = tensor
    tensor, view = _observed(view, tensor)
    if view is not None and not tensor.retains_grad:
        view.retained.append(tensor)
    # The gradient is that of the tensor as it is after any write, and these would miss one.
    if type(tensor) is Sliced and tensor.replica is not None:
        tensor.view_.aliases.freeze(tensor.replica, "A gathered tensor that retains its gradient")
    if type(given) is Pending and given.plain is not None and given.plain is not tensor:
        given.sums.aliases.freeze(given.plain, "A sum over the batch that retains its gradient")
    with torch._C.DisableTorchFunction():
        for each in parts_of(tensor.local) if type(tensor) is Sliced else [tensor]:
            _RETAIN_GRAD(each)


def _on_true_gradient(view: View, hook: Hook, gradient: Tensor) -> Tensor:
    """Run a hook of a plain tensor, which need not be linear."""
    total = true_gradient(view, gradient)
    changed = hook(total)
    return counted_once(total if changed is None else with_plain(changed), view.group)


def _as_gradient_of(x: Sliced) -> Callable[[Sequence[Tensor]], Sliced]:
    """Return a function that wraps each device's gradient of the rows of ``x``. It does not keep ``x`` alive."""
    split, view, origin = x.split_, x.view_, x.origin

    def sliced(gradients: Sequence[Tensor]) -> Sliced:
        view.sums.origin = hash((origin,))
        return Sliced(Parts(gradients, split.rows.devices) if split.rows.devices else gradients[0], split, view)

    return sliced


def _hook_on_rows(x: Sliced, hook: Hook) -> object:
    split = x.split_
    sliced = _as_gradient_of(x)

    def on_rows(gradient: Tensor) -> Tensor | None:
        changed = hook(sliced([gradient]))
        return None if changed is None else part(with_plain(changed), split)

    def on_parts(gradients: Sequence[Any]) -> None:
        if hook(sliced(gradients)) is not None:
            raise ViewError("A hook changes a gradient, whose rows the other devices have already passed on.")

    if type(x.local) is Parts:
        return torch.autograd.graph.register_multi_grad_hook(x.local.parts, on_parts)
    return _add_hook(x.local, on_rows)


# A module's backward hooks


def pass_module_hooks(view: View, run: Callable[..., Any], attach: Callable[[Any], None], args: Any) -> Any:
    """Stands for torch's ``run``, which passes a module's inputs or outputs through a node, and calls ``attach`` on it.

    Here the node gets the local rows, and its hooks the true gradients.
    """
    view.late_hooks += view.is_replicated
    values = with_plain(list(args))
    values = [each.replica if type(each) is Sliced and each.stands_for_replica() else each for each in values]
    if any(type(each) is Sliced and each.view_.is_solo for each in values):
        raise ViewError("A module has a backward hook, in a step in which only some ranks have run a layer.")
    places = [place for place, each in enumerate(values) if isinstance(each, Tensor)]
    tensors = [values[place] for place in places]
    owns = [parts_of(each.local) if type(each) is Sliced else [each] for each in tensors]
    widths = list(map(len, owns))
    splits = [each.split_ if type(each) is Sliced else None for each in tensors]
    joins = [
        _as_gradient_of(each) if type(each) is Sliced else lambda own: true_gradient(view, *own) for each in tensors
    ]

    def by_tensor(flat: Sequence[Any]) -> list[list[Any]]:
        remaining = iter(flat)
        return [[next(remaining) for _ in range(width)] for width in widths]

    def joined(gradients: Sequence[Any]) -> tuple[Tensor | None, ...]:
        return tuple(None if own[0] is None else join(own) for join, own in zip(joins, by_tensor(gradients)))

    def on_node(hook: Callable[..., Any], of_inputs: Sequence[Any], of_outputs: Sequence[Any]) -> object:
        if (changed := hook(joined(of_inputs), joined(of_outputs))) is None:
            return None
        flat: list[Tensor | None] = []
        for gradient, split, width in zip(with_plain(changed), splits, widths):
            if gradient is None:
                flat += [None] * width
            else:
                flat += [counted_once(gradient, view.group)] if split is None else parts_of(part(gradient, split))
        return tuple(flat)

    def attach_ours(node: Any) -> None:
        view.has_hooks = True
        attach(SimpleNamespace(register_hook=lambda hook: node.register_hook(partial(on_node, hook))))

    view.aliases.catch_up()
    passed, is_tracked = run(attach_ours, tuple(local for own in owns for local in own))
    if is_tracked is None:
        return args, None
    for place, tensor, own in zip(places, tensors, by_tensor(passed)):
        values[place] = _as_gradient_of(tensor)(own) if type(tensor) is Sliced else own[0]
        if type(tensor) is Sliced:
            values[place].layout_ = tensor.layout_
    return tuple(values) if type(args) is tuple else type(args)(*values), places


# Around a backward


@contextmanager
def with_true_gradients(
    view: View, outputs: Sequence[Any], exchanged: Sequence[Tensor] | None = None
) -> Iterator[None]:
    """Run a backward from ``outputs`` in here. The strategy sums the gradients of the ``exchanged`` parameters."""
    if view.is_in_engine:
        yield
        return
    view.aliases.catch_up()
    is_nested = view.backwards > 0  # As a reentrant checkpoint's is. The outer one sees to parameters and to the rest.
    with ExitStack() as stack:
        stack.enter_context(view.running_backward())
        if view.group.size > 1:
            _sum_at_leaves(view, outputs, () if is_nested else exchanged, stack)
        if is_nested:
            yield
            return
        held = [tensor.grad for tensor in view.retained]
        for tensor in view.retained:
            tensor.grad = None
        yield
    for tensor, earlier in zip(view.retained, held):
        fresh = None if tensor.grad is None else true_gradient(view, tensor.grad)
        tensor.grad = earlier if fresh is None else fresh if earlier is None else earlier + fresh
    if view.has_replicas:
        view.gather_again("gradients")


def exchange_held_gradients(view: View, inputs: Sequence[Any]) -> None:
    """Make ``.grad`` true before the user's backward adds to ``inputs``, or without any to all parameters.

    While gradients accumulate, the true one is the mean of the ranks' ``.grad``.
    """
    if view.group.size == 1 or view.rank.module is None or view.backwards:
        return
    wanted = set(map(id, inputs))
    for parameter in _replicated(view.rank.module.parameters()):
        held = parameter.grad
        if held is not None and not held.is_sparse and (not wanted or id(parameter) in wanted):
            held.detach().copy_(true_gradient(view, held.detach()) / view.group.size)


def _replicated(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Leave out sharded parameters, whose gradients arrive summed, and the full weights that stand in for them."""
    return [each for each in parameters if not is_shard(each) and each.is_leaf]


def _sum_at_leaves(view: View, outputs: Sequence[Any], exchanged: Sequence[Tensor] | None, stack: ExitStack) -> None:
    outer = view.leaves
    known = dict.fromkeys(map(id, exchanged or ()), False) | outer
    summed = {id(leaf): leaf for leaf in _leaves(outputs) if id(leaf) not in known and HOLDS_ROWS not in vars(leaf)}
    parameters = list(exchanged or ())
    if view.rank.module is not None and (summed or exchanged is None):
        parameters = _replicated(view.rank.module.parameters())  # Also new ones, and those in a reentrant checkpoint.
        for parameter in parameters:
            if exchanged is not None:
                summed.pop(id(parameter), None)
                known.setdefault(id(parameter), False)
            elif parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                summed[id(parameter)] = parameter
    for leaf in {*summed.values(), *(each for each in parameters if each._backward_hooks)}:
        if (hooks := leaf._backward_hooks) and id(leaf) not in outer:
            stack.enter_context(hooks_replaced(hooks, lambda hook: partial(_on_true_gradient, view, hook)))
    for leaf in summed.values():
        stack.callback(_add_hook(leaf, partial(true_gradient, view)).remove)
    stack.enter_context(attributes_set(view, {"leaves": known | dict.fromkeys(summed, True)}))


def _leaves(outputs: Sequence[Any]) -> list[Tensor]:
    """The tensors to whose ``.grad`` a backward from ``outputs`` adds."""
    found = [each for each in outputs if isinstance(each, Tensor) and each.is_leaf and each.requires_grad]
    starts = [each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs]
    nodes: list[Any] = [node for node in starts if node is not None]
    seen = {None, *nodes}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                if type(child) is _ACCUMULATE_GRAD:
                    found.append(child.variable)
                else:
                    nodes.append(child)
    return found
