"""Leave ``.grad`` at None for what only an unused result depends on, as eager autograd does.

A compiled backward gives zeros there, on which weight decay acts. Which weights share a compiled backward depends on
where the exchanges fall, and so on the device count.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from lightning_dpx.compiling.batch_norm import ALL_REDUCE_NODE
from lightning_dpx.compiling.dynamo import COMPILED_NODE

_MOST_VIEWS = 8  # Between a compiled node and one of its results.


def reach_of(result: Tensor, anchors: Mapping[int, int]) -> frozenset[int]:
    """The inputs that a result's gradient reaches. ``anchors`` gives each one's place, by the ``id`` of its leaf."""
    reached = {anchors.get(id(result))}
    todo: list[Any] = [result.grad_fn]
    seen = {None}
    while todo:
        if (node := todo.pop()) not in seen:
            seen.add(node)
            reached.add(anchors.get(id(getattr(node, "variable", None))))
            edges = node.next_functions[:1] if ALL_REDUCE_NODE in node.name() else node.next_functions  # No token.
            todo += [each for each, _ in edges]
    return frozenset(place for place in reached if place is not None)


def edges_of(inputs: Sequence[Tensor]) -> list[object]:
    """How autograd knows each input. Ask before the call, which may write to them."""
    return [id(each) if each.grad_fn is None else (each.grad_fn, each.output_nr) for each in inputs]


def drop_unreached(results: Sequence[Tensor], reaches: Sequence[frozenset[int]], edges: Sequence[object]) -> None:
    """Have the compiled node behind ``results`` give no gradient to inputs that no used result reaches."""
    nodes = set()
    by_slot: dict[int, frozenset[int]] = {}
    for result, reach in zip(results, reaches):
        node: Any = result.grad_fn
        slot = result.output_nr
        for _ in range(_MOST_VIEWS):
            if node is None or (node, slot) in edges or node.name() == COMPILED_NODE or len(node.next_functions) != 1:
                break
            ((node, slot),) = node.next_functions
        if node is not None and (node, slot) not in edges and node.name() == COMPILED_NODE:
            nodes.add(node)
            by_slot[slot] = by_slot.get(slot, frozenset()) | reach
    if len(nodes) == 1:
        (node,) = nodes
        node.register_hook(partial(_filtered, by_slot, frozenset().union(*reaches), edges, node.next_functions))


def _filtered(
    by_slot: Mapping[int, frozenset[int]],
    reachable: frozenset[int],
    edges: Sequence[object],
    next_edges: Sequence[Any],
    given: Sequence[Tensor | None],
    arrived: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...] | None:
    slots = [slot for slot, gradient in enumerate(arrived) if gradient is not None]
    reached = frozenset().union(*(by_slot.get(slot, reachable) for slot in slots))
    if reached == reachable:
        return None
    unreached = {edges[place] for place in reachable - reached} - {edges[place] for place in reached}
    keys = (id(node.variable) if hasattr(node, "variable") else (node, slot) for node, slot in next_edges)
    return tuple(None if key in unreached else gradient for key, gradient in zip(keys, given))
