"""Recurrent layers and packed sequences. Each device runs whole sequences."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_dpx.view import routes
from lightning_dpx.view.arguments import leaves
from lightning_dpx.view.rules.table import first_sliced, has_own_rows, map_results, need, only_sliced, part, plain, rule
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Split

_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


@rule("lstm gru rnn_tanh rnn_relu")
def _recurrent(func: Any, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    x = only_sliced(x)
    if not isinstance(args[2], bool):
        return _of_packed(func, x, *args)
    *settings, batch_first = args
    batch = 0 if batch_first else 1
    if x.split_.dim != batch:  # It is cut along time.
        need(has_own_rows(x) and x.shape[batch] > 1)
        by_sequence = Split(batch, x.view_.rows_of(x.shape[batch]))
        x = x.like(part(x, by_sequence), by_sequence)
    return _layers(func.__name__, lambda *own: func(*own, batch_first), F.dropout, x, x.split_.at(1), *settings)


def _of_packed(func: Any, x: Sliced, batch_sizes: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    """Each device gets a run of sequences with its share of the tokens, as a packed sequence of its own."""
    sizes = plain(batch_sizes, "a packed sequence")
    need(x.split_.dim == 0 and sizes[0] > 1 and sizes.sum() == len(x))
    is_token = torch.arange(sizes[0], device="cpu") < sizes[:, None]  # By time and sequence.
    lengths = is_token.sum(0)
    starts = lengths.cumsum(0) - lengths
    devices = len(x.split_.rows.sizes)
    owners = (starts + lengths // 2) * devices // len(x)
    owners_of_tokens = owners.expand_as(is_token)[is_token]
    order = owners_of_tokens.argsort(stable=True)
    sequences, tokens = (
        x.split_.rows.resized(each.bincount(minlength=devices).tolist()) for each in (owners, owners_of_tokens)
    )

    def run(own: range, data: Tensor, state: Any, *args: Any) -> Any:
        if own:
            own_sizes = (sizes - own.start).clamp(max=len(own))
            return func(data, own_sizes[own_sizes > 0], state, *args)
        state = map_results(state, lambda each: F.pad(each, (0, 0, 0, 1)))  # torch takes no empty batch.
        output, *last = func(F.pad(data, (0, 0, 0, 1)), sizes.new_ones(1), state, *args)
        return output[:0], *(each[:, :0] for each in last)

    def drop(x: Sliced, rate: float, training: bool) -> Tensor:
        """The mask is drawn sequence after sequence, which is one order on any device count."""
        time, sequence = is_token.nonzero()[order].T
        places = Split(0, tokens).cut((starts[sequence] + time).to(x.device, non_blocking=True))
        scales = only_sliced(F.dropout(torch.ones_like(x), rate, training)).local
        return x.like(x.local * tokens.each(lambda own, scales, places: scales[places - own.start], scales, places))

    dealt = x.like(routes.take(x, order, Split(0, tokens)), Split(0, tokens))
    output, *last = _layers(func.__name__, partial(sequences.each, run), drop, dealt, Split(1, sequences), *settings)
    return x.like(routes.take(output, order.argsort(), x.split_)), *last


def _layers(
    mode: str,
    run: Callable[..., Any],
    drop: Callable[..., Tensor],
    x: Sliced,
    of_state: Split,
    state: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    both_ways: bool,
) -> tuple[Sliced, ...]:
    """With dropout between them, the layers run one at a time. So they do in evaluation, on the same weight buffers."""
    state = map_results(state, lambda each: part(each, of_state).contiguous())  # As cuDNN wants it.
    at_once = 1 if dropout else layers
    ways = 1 + both_ways
    weights_of_layer = len(weights) // layers
    if at_once < layers and x.is_cuda and _are_in_one_buffer(weights):
        for first in range(0, len(weights), weights_of_layer):
            _flatten_layer(mode.upper(), weights[first : first + weights_of_layer], has_biases, both_ways)
    last_states = []
    for first in range(0, layers, at_once):
        if first:
            x = only_sliced(drop(x, dropout, training))
        own_state = map_results(state, lambda each, first=first: each[first * ways : (first + at_once) * ways])  # type: ignore[misc]
        own_weights = weights[first * weights_of_layer : (first + at_once) * weights_of_layer]
        output, *last = run(x.local, own_state, own_weights, has_biases, at_once, 0.0, training, both_ways)
        x = x.like(output)
        last_states.append(last)
    return x, *(x.like(torch.cat(each), of_state) for each in zip(*last_states))


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(func: Any, x: Tensor, state: Any, *weights: Tensor | None) -> Any:
    first = only_sliced(first_sliced(leaves([x, state])), weights)
    need(first.split_.dim == 0)
    own = partial(part, split=first.split_)
    return map_results(func(own(x), map_results(state, own), *weights), first.like)


@rule("_pack_padded_sequence")
def _pack(func: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """torch packs the tokens' numbers, which then pick the rows."""
    x = only_sliced(x)
    need(x.ndim > 1 and x.split_.dim < 2 and x.numel())
    numbers = torch.arange(x.shape[:2].numel(), device="cpu").view(x.shape[:2])
    index, batch_sizes = func(numbers, plain(lengths, "lengths"), batch_first)
    need(len(index) > 1)
    tokens = Split(0, x.view_.rows_of(len(index)))
    return x.like(routes.take(only_sliced(x.flatten(0, 1)), index, tokens), tokens), batch_sizes


@rule("_pad_packed_sequence")
def _pad(func: Any, x: Tensor, sizes: Tensor, batch_first: bool, fill: float, length: int) -> tuple[Tensor, Tensor]:
    x = only_sliced(x)
    index, lengths = func(torch.arange(len(x), device="cpu"), plain(sizes, "a packed sequence"), True, -1, length)
    need(x.split_.dim == 0 and len(index) > 1)
    is_padding = (index < 0).reshape(-1, *[1] * (x.ndim - 1)).to(x.device, non_blocking=True)
    slots = Split(0, x.view_.rows_of(len(index)), inner=index.shape[1])
    padded = x.like(routes.take(x, index.flatten().clamp(min=0), slots), slots).masked_fill(is_padding, fill)
    padded = padded.unflatten(0, index.shape)
    return padded if batch_first else padded.transpose(0, 1).contiguous(), lengths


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
