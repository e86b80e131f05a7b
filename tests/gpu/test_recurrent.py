"""RNNs under the view meet cuDNN's demands: a contiguous state, and each call's weights in one buffer."""

import warnings

import pytest
import torch
from ranks import on_ranks
from simulated import recurrent
from torch import nn
from toys import PlainSGD, assert_same, loader, report, trainer

pytestmark = pytest.mark.gpu

RNNS = {
    "LSTM": lambda dropout: nn.LSTM(2, 4, 2, dropout=dropout, batch_first=True),
    "projected": lambda dropout: nn.LSTM(2, 5, 3, dropout=dropout, batch_first=True, bidirectional=True, proj_size=2),
    "GRU": lambda dropout: nn.GRU(2, 2, 2, dropout=dropout, batch_first=True, bidirectional=True, bias=False),
    "RNN": lambda dropout: nn.RNN(2, 4, 2, dropout=dropout, batch_first=True),
}


class Recurrent(PlainSGD):
    def __init__(self, name, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = RNNS[name](dropout).double()

    def forward(self, x):
        return super().forward(self.rnn(torch.stack(x.chunk(2, 1), 1))[0][:, -1])


def run_without_copies(kind, devices, model, view="global"):
    """The report, and the RNNs whose weights were moved into a buffer."""

    def go():
        warnings.filterwarnings("error", "RNN module weights")
        fitted, module = (
            trainer(kind, devices, {"seed": 0, "view": view} if kind != "stock" else {}, num_sanity_val_steps=1),
            model(),
        )
        fitted.fit(module, loader(10, 4), loader(6, 4))
        moves = list(recurrent.flattenings)
        fitted.test(module, loader(6, 4), verbose=False)  # In inference mode.
        return report(fitted, module), moves

    return on_ranks(go, devices if kind == "ddp" else 1)[0]


def test_two_layers_run_without_gradients():
    two, one = (run_without_copies(*run, lambda: Recurrent("LSTM", 0))[0] for run in (("ddp", 2), ("stock", 1)))
    assert_same(two, one)


@pytest.mark.parametrize("name", RNNS)
def test_a_layer_at_a_time_does_not_copy_the_weights_at_each_call(name):
    (two, moves), (one, _) = (run_without_copies("ddp", count, lambda: Recurrent(name, 0.5)) for count in (2, 1))
    assert_same(two, one)
    assert len(moves) <= 4  # The whole RNN when it comes to the GPU, and then each layer once.


def test_evaluation_has_no_dropout():
    def validate(kind, devices):
        def go():
            return trainer(kind, devices).validate(Recurrent("LSTM", 0.5), loader(), verbose=False)

        return on_ranks(go, devices)[0]

    torch.testing.assert_close(validate("ddp", 2), validate("stock", 1))


def test_a_replica_has_its_weights_in_one_buffer():
    two, one = (
        run_without_copies(*run, lambda: Recurrent("LSTM", 0), view="slice")[0] for run in (("dp", 2), ("stock", 1))
    )
    assert_same(two, one)
