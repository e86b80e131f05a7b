"""Layers that treat rows alone, and BatchNorm, which does not."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_dpx.sync.batch_statistics import global_batch_norm
from lightning_dpx.view.parts import Parts, parts_of
from lightning_dpx.view.rules.table import map_results, need, only_sliced, part, rule
from lightning_dpx.view.sliced import Sliced

_OF_NORMS = ("running_mean", "running_var", "weight", "bias")
_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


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


rule("tril triu")(_all_but(2))
rule(F.pixel_shuffle, F.pixel_unshuffle, F.unfold)(_all_but(3))
rule(F.embedding)(_leaves_alone(_of_embedding))
rule(F.one_hot)(_leaves_alone(lambda x, num_classes=-1: x.ndim if num_classes > 0 else 0))
rule(F.layer_norm, F.rms_norm)(_leaves_alone(lambda x, shape, *args, **kwargs: x.ndim - len(shape)))
rule(F.pad)(_leaves_alone(lambda x, pad, mode, value: x.ndim - len(pad) // 2 - (mode != "constant")))
rule(F.interpolate, torch.group_norm, F.prelu, torch.prelu)(_leaves_alone(lambda x, /, *args, **kwargs: x.ndim > 1))
for axes in (1, 2, 3):
    names = ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
    rule(*(getattr(F, f"{name}{axes}d") for name in names))(_all_but(axes + 1))


@rule(F.grid_sample)
def _grid_sample(func: Any, x: Tensor, grid: Tensor, **kwargs: object) -> Sliced:
    x = only_sliced(x)
    need(x.split_.dim == 0)
    return x.like(func(x.local, part(grid, x.split_), **kwargs))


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
    mean, variance = running
    results = global_batch_norm(x.view_.rank, x.tag("BatchNorm"), parts_of(x.local), mean, variance, **kwargs)
    return x.like(Parts(results, x.local.devices) if type(x.local) is Parts else results[0])


@rule("lstm gru rnn_tanh rnn_relu")
def _recurrent(
    func: Any,
    x: Tensor,
    state: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    both_ways: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """With dropout between them, the layers run one at a time. So they do in evaluation, on the same weight buffers."""
    x = only_sliced(x)
    need(isinstance(weights, list))  # A packed sequence has other arguments.
    need(x.split_.dim == (0 if batch_first else 1))
    of_state = x.split_.at(1)
    state = map_results(state, lambda each: part(each, of_state).contiguous())  # As cuDNN wants it.
    at_once = 1 if dropout else layers
    ways = 1 + both_ways
    weights_of_layer = len(weights) // layers
    if at_once < layers and x.is_cuda and _are_in_one_buffer(weights):
        for first in range(0, len(weights), weights_of_layer):
            _flatten_layer(func.__name__.upper(), weights[first : first + weights_of_layer], has_biases, both_ways)
    last_states = []
    for first in range(0, layers, at_once):
        if first:
            x = only_sliced(F.dropout(x, dropout, training))
        own_state = map_results(state, lambda each, first=first: each[first * ways : (first + at_once) * ways])  # type: ignore[misc]
        own_weights = weights[first * weights_of_layer : (first + at_once) * weights_of_layer]
        output, *last = func(
            x.local, own_state, own_weights, has_biases, at_once, 0.0, training, both_ways, batch_first
        )
        x = x.like(output)
        last_states.append(last)
    return x, *(x.like(torch.cat(each), of_state) for each in zip(*last_states))


def _are_in_one_buffer(weights: Sequence[Tensor]) -> bool:
    """Whether ``flatten_parameters`` has laid out these weights for one call of cuDNN over all layers."""
    are_parameters = all(type(weight) is nn.Parameter for weight in weights)
    return are_parameters and len({weight.untyped_storage().data_ptr() for weight in weights}) == 1


def _flatten_layer(mode: str, weights: Sequence[Tensor], has_biases: bool, both_ways: bool) -> None:
    """Move one layer's weights into a buffer of their own. Otherwise cuDNN copies them into one at each call."""
    by_input, by_hidden = weights[:2]
    hidden = len(by_hidden) // _GATES[mode]
    projection = 0 if by_hidden.shape[1] == hidden else by_hidden.shape[1]
    with torch.inference_mode(False):
        layer = nn.RNNBase(
            mode,
            by_input.shape[1],
            hidden,
            bias=has_biases,
            bidirectional=both_ways,
            proj_size=projection,
            device="meta",
        )
        for name, weight in zip(dict(layer.named_parameters()), weights):
            setattr(layer, name, weight)
        layer.flatten_parameters()
