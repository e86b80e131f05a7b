"""The fused cells that torch's RNNs call on a GPU without cuDNN, from operations that autograd can follow."""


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


KERNELS = {"_thnn_fused_lstm_cell": lstm_cell, "_thnn_fused_gru_cell": gru_cell}
