"""RNNs with cuDNN's demands: a contiguous state, and the weights of a call in one buffer of their own.

They run on the fused cells that torch calls without cuDNN, which are made of operations that autograd can follow.
"""

import warnings
from functools import partial

import torch
import torch.backends.cudnn.rnn
from torch.utils._pytree import tree_leaves

from simulated import device

flattenings = []  # The arguments that describe each RNN whose weights were moved into a buffer.


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


def lstm_cell(by_input, by_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _with_bias(by_input, input_bias) + _with_bias(by_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates.detach()


def gru_cell(by_input, by_hidden, hidden, input_bias=None, hidden_bias=None):
    inputs, hiddens = (
        _with_bias(by_input, input_bias).chunk(3, dim=1),
        _with_bias(by_hidden, hidden_bias).chunk(3, dim=1),
    )
    reset, keep = ((inputs[gate] + hiddens[gate]).sigmoid() for gate in (0, 1))
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return candidate + keep * (hidden - candidate), by_input.detach()


def _in_cudnns_order(weights):
    return sorted(weights, key=lambda weight: -weight.ndim)  # All layers' matrices, and then their biases.


def _flatten(weights, of_a_cell, inputs, mode, hidden, projection, layers, batch_first, both_ways):
    assert len(weights) == of_a_cell * layers * (1 + both_ways)
    gates = {"LSTM": 4, "GRU": 3}.get(mode, 1) * hidden
    assert (weights[0].shape, weights[1].shape) == ((gates, inputs), (gates, projection or hidden))
    flattenings.append((mode, layers))
    ordered = _in_cudnns_order(weights)
    buffer = torch.cat([weight.flatten() for weight in ordered])
    for weight, place in zip(ordered, buffer.split([weight.numel() for weight in ordered])):
        weight.data = place.view_as(weight)


def _is_flat(weights):
    address = weights[0].untyped_storage().data_ptr()
    for weight in _in_cudnns_order(weights):
        if weight.data_ptr() != address:
            return False
        address += weight.nbytes
    return True


def _rnn(operator, x, state, weights, *args):
    if x.numel():  # cuDNN takes no empty batch, so torch does without it.
        if not all(each.is_contiguous() for each in tree_leaves(state)):
            raise RuntimeError("rnn: hx is not contiguous")
        if not _is_flat(weights):
            warnings.warn("RNN module weights are not part of single contiguous chunk of memory.", stacklevel=1)
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, x, state, weights, *args)


def install():
    names = ("lstm", "gru", "rnn_tanh", "rnn_relu")
    kernels = {f"{name}.input": partial(_rnn, getattr(torch.ops.aten, name).input) for name in names}
    kernels |= {"_thnn_fused_lstm_cell": lstm_cell, "_thnn_fused_gru_cell": gru_cell}
    device.add_kernels("AutogradCUDA", kernels)
    device.add_kernels("CUDA", kernels)  # For inference mode.
    torch.backends.cudnn.is_acceptable = lambda tensor: tensor.is_cuda
    torch.backends.cudnn.rnn.get_cudnn_mode = str
    torch._use_cudnn_rnn_flatten_weight = lambda: True
    torch._cudnn_rnn_flatten_weight = _flatten
