"""Layers that treat rows alone, and BatchNorm, which does not."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dpx.view import routes
from lightning_dpx.view.parts import Parts
from lightning_dpx.view.rules.table import RULES, map_results, need, only_sliced, part, plain, rule
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Split

_OF_NORMS = ("running_mean", "running_var", "weight", "bias")


def _leaves_alone(dimensions: Callable[..., int]) -> Callable[..., Any]:
    """For a layer on one sliced tensor. ``dimensions`` tells from its arguments how many leading ones are batch."""

    def apply(func: Any, x: Tensor, /, *args: object, **kwargs: object) -> Any:
        x = only_sliced(x, (*args, *kwargs.values()))
        need(x.split_.dim < dimensions(x, *args, **kwargs))
        return map_results(func(x.local, *args, **kwargs), x.like)

    return apply


def _all_but(last: int) -> Callable[..., Any]:
    return _leaves_alone(lambda x, /, *args, **kwargs: x.ndim - last)


def _of_embedding(
    x: Tensor, *args: object, max_norm: object = None, scale_grad_by_freq: bool = False, **_: object
) -> int:
    return x.ndim if max_norm is None and not scale_grad_by_freq else 0  # Both look at all rows.


@rule(F.linear)
def _linear(func: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Sliced:
    x = only_sliced(x, (weight, bias))
    need(x.split_.dim < x.ndim - 1)
    return x.like(func(x.local, weight, bias))


rule("tril triu", F.fold)(_all_but(2))
rule(F.pixel_shuffle, F.pixel_unshuffle, F.unfold)(_all_but(3))
rule(F.embedding)(_leaves_alone(_of_embedding))
rule(F.one_hot)(_leaves_alone(lambda x, num_classes=-1: x.ndim if num_classes > 0 else 0))
rule("layer_norm rms_norm")(_leaves_alone(lambda x, normalized_shape, *args, **kwargs: x.ndim - len(normalized_shape)))
# torch.compile looks inside F.pad, and calls what it calls.
rule(F.pad, torch._C._nn.pad)(_leaves_alone(lambda x, pad, mode, value: x.ndim - len(pad) // 2 - (mode != "constant")))
rule(F.interpolate, torch.group_norm, F.prelu, torch.prelu)(_leaves_alone(lambda x, /, *args, **kwargs: x.ndim > 1))
for axes in (1, 2, 3):
    names = ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
    rule(*(getattr(F, f"{name}{axes}d") for name in names))(_all_but(axes + 1))


@rule(F.grid_sample)
def _grid_sample(func: Any, x: Tensor, grid: Tensor, **kwargs: object) -> Sliced:
    x = only_sliced(x)
    need(x.split_.dim == 0)
    return x.like(func(x.local, part(grid, x.split_), **kwargs))


def _of_regions(func: Any, x: Tensor, regions: Tensor, *args: object) -> Any:
    """torchvision's pooling of regions, each on its image's device. The host waits to learn which that is."""
    x = only_sliced(x)
    regions = plain(regions, "regions")
    images = regions[:, 0].cpu().long()
    need(x.split_ == (0, x.split_.rows, 1, 1) and (images.diff() >= 0).all())
    need(((images >= 0) & (images < len(x))).all())
    rows = x.split_.rows
    split = Split(0, rows.resized(routes.owners(x.split_)[images].bincount(minlength=len(rows.sizes)).tolist()))

    def of_images(own: range, local: Tensor, regions: Tensor) -> Any:
        return func(local, torch.cat([regions[:, :1] - own.start, regions[:, 1:]], 1), *args)

    results = map_results(rows.each(of_images, x.local, split.cut(regions)), lambda local: x.like(local, split))
    return results if len(images) > 1 else map_results(results, lambda each: plain(each, "a region"))


# By name, since torchvision is not imported.
RULES.update({f"torchvision::{name}": _of_regions for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")})


@rule(F.instance_norm)
def _instance_norm(func: Any, x: Tensor, **kwargs: Any) -> Sliced:
    x = only_sliced(x, kwargs.values())
    need(x.split_.dim == 0 and (kwargs["running_mean"] is None or not kwargs["use_input_stats"]))

    def of_rows(rows: range, local: Tensor, *tensors: Tensor | None) -> Tensor:
        named = kwargs | dict(zip(_OF_NORMS, tensors))
        if rows:
            return func(local, **named)
        return func(torch.cat([local, local.new_zeros(1, *x.shape[1:])]), **named)[:0]  # It takes no empty batch.

    return x.like(x.split_.rows.each(of_rows, x.local, *(kwargs[name] for name in _OF_NORMS)))


@rule(F.batch_norm)
def _batch_norm(func: Any, x: Tensor, *running: Tensor | None, training: bool, **kwargs: Any) -> Sliced:
    x = only_sliced(x, (*running, *kwargs.values()))
    need(x.split_.dim != 1 and x.ndim > 1 and x.numel() > x.shape[1] * training)
    if not training or len(x.split_.rows.sizes) == 1:
        return x.like(func(x.local, *running, training=training, **kwargs))
    results = x.view_.batch_norm(x, *running, **kwargs)
    return x.like(Parts(results, x.local.devices) if type(x.local) is Parts else results[0])
