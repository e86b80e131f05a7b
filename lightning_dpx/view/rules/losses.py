"""torch's losses: each rank works out those of its own items, and their sum is left pending."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_dpx.devices import widest_float
from lightning_dpx.view.rules.pointwise import on_parts
from lightning_dpx.view.rules.table import need, only_sliced, part, plain, rule


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _need_todays_arguments(reduction: str, kwargs: dict[str, Any]) -> None:
    need(reduction in ("none", "mean", "sum") and kwargs.get("reduce") is None and kwargs.get("size_average") is None)


@rule(F.cross_entropy, F.nll_loss)
def _of_labels(func: Any, x: Tensor, target: Tensor, *, weight: Tensor | None, reduction: str, **kwargs: Any) -> Tensor:
    _need_todays_arguments(reduction, kwargs)
    x = only_sliced(x)
    need(x.ndim > 1 and x.split_.dim == 0 and x.numel())
    labels = part(target, x.split_)
    weight = plain(weight, "class weights")
    losses = func(x.local, labels, weight, reduction="none", **kwargs)
    if reduction != "mean" or labels.is_floating_point():
        return _reduced(x.like(losses), reduction)

    counted = labels != kwargs["ignore_index"]
    weights = counted if weight is None else weight[labels * counted] * counted
    wide = widest_float(x.device)  # So that the order of the sum hardly shows.
    # Without any label this is NaN. The gradients of ignored labels are 0 all the same.
    return x.view_.sums.mean(losses.sum(dtype=wide), weights.sum(dtype=wide), losses.dtype, partial(x.tag, "loss"))


@rule(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
def _of_elements(func: Any, x: Tensor, target: Tensor, *, reduction: str, **kwargs: Any) -> Tensor:
    _need_todays_arguments(reduction, kwargs)
    need(x.shape == target.shape)
    need(kwargs.get("weight") is None or "binary" in func.__name__)  # The others divide by the weights' sum.
    return _reduced(on_parts(func, (x, target), {**kwargs, "reduction": "none"}), reduction)


@rule(F.kl_div)
def _divergence(func: Any, x: Tensor, target: Tensor, *, reduction: str, **kwargs: Any) -> Tensor:
    _need_todays_arguments("sum" if reduction == "batchmean" else reduction, kwargs)
    need(x.shape == target.shape)
    losses = on_parts(func, (x, target), {**kwargs, "reduction": "none"})
    return losses.sum() / len(x) if reduction == "batchmean" else _reduced(losses, reduction)
