"""Gather the live tensors of a view, so that they keep their aliases and their gradients."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_dpx.view.aliases import AliasTracker, share_memory
from lightning_dpx.view.layout import Layout, as_aliases, with_strides
from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.sliced import Sliced

Key = tuple[int, int]  # A tensor's origin, and how many live ones before it have the same.


class Description(NamedTuple):
    """What a rank knows of a live tensor. All go by rank 0's, which has the most rows."""

    layout: Layout
    storage: int
    graph: int  # Alike for a base and its differentiable views.
    identity: int
    is_base: bool
    is_observed: bool  # By a hook, or by `retain_grad`.
    has_gradient: bool


def by_key(tensors: Sequence[Sliced]) -> dict[Key, Sliced]:
    seen: Counter[int] = Counter()
    keyed = {}
    for tensor in tensors:
        keyed[tensor.origin, seen[tensor.origin]] = tensor
        seen[tensor.origin] += 1
    return keyed


def describe(tensor: Sliced) -> Description:
    local = parts_of(tensor.local)[0]
    base = local if local._base is None or (local.is_leaf and local.requires_grad) else local._base
    return Description(
        tensor.global_layout(),
        storage=id(local.untyped_storage()) if tensor.numel() else id(tensor),
        graph=id(base),
        identity=id(local),
        is_base=base is local,
        is_observed=local.retains_grad or bool(local._backward_hooks),
        has_gradient=tensor.keeps_gradient and local.grad is not None,
    )


def replicate(tensors: Sequence[tuple[Sliced, Description]], tracker: AliasTracker, doing: str) -> None:
    """Give each tensor its ``replica``, and move the gradients of its rows there. All ranks pass the same."""
    by_storage = defaultdict(list)
    for tensor, description in tensors:
        if tensor.replica is None:
            by_storage[description.storage].append((tensor, description))
    for aliases in by_storage.values():
        with torch.inference_mode(aliases[0][0].local.is_inference()), torch.enable_grad():
            _replicate_aliases(aliases, tracker, doing)
    with_gradient = [tensor for tensor, description in tensors if description.has_gradient]
    for tensor in with_gradient:
        fresh = tensor.gathered(doing, tensor.local.grad)
        tensor.gradient = fresh if tensor.gradient is None else tensor.gradient + fresh
    for tensor in with_gradient:  # Several may have the same rows.
        tensor.local.grad = None


def _replicate_aliases(aliases: Sequence[tuple[Sliced, Description]], tracker: AliasTracker, doing: str) -> None:
    tensors, descriptions = zip(*aliases)
    replicas = [tensor.gathered(doing) for tensor in tensors]
    members = Counter(graph for graph, _ in {(each.graph, each.identity) for each in descriptions})
    # As a view of the gathered base, such a tensor sends its gradient past its own rows.
    bypassed = [members[each.graph] > 1 and not each.is_base for each in descriptions]
    can_share = not any(is_bypassed and each.is_observed for is_bypassed, each in zip(bypassed, descriptions))
    shares = can_share and len(tensors) > 1
    if shares:
        replicas = as_aliases(replicas, [each.layout for each in descriptions], [each.graph for each in descriptions])
    else:
        replicas = [with_strides(replica, each.layout.strides) for replica, each in zip(replicas, descriptions)]

    lent = [copy.tensor for copy in tracker.in_use if share_memory(copy.local, tensors[0].local)]
    for tensor, replica, is_bypassed in zip(tensors, replicas, bypassed):
        tensor.replica = replica
        tensor.node = None if shares and is_bypassed else replica.grad_fn
        tensor.has_aliases = shares
    if lent or not can_share or any(tensor.local.retains_grad for tensor in tensors):
        for each in (*lent, *replicas):
            tracker.freeze(each, f"A tensor that was gathered for {doing}")
