"""The picture shows measured distances, and the user's words as they are."""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from torch.utils.data import DistributedSampler
from toys import PlainSGD, fit, loader, with_loss

from lightning_dpx import Verification, verify
from lightning_dpx.errors import ConfigurationError

REPORT = Verification(agrees=True, devices=2, steps=3, precision="float64")


def flat(run):
    return torch.cat([each.flatten() for each in run["weights"].values()])


def lines(model, data, path=None):
    def go():
        figure = verify(model, data, steps=1, strategy="dpx_dp").plot(path, steps=2)
        assert figure._repr_png_().startswith(b"\x89PNG")
        assert all(list(line.get_xdata()) == [1, 2] for line in figure.axes[0].lines)
        return {line.get_label().partition(":")[0]: line.get_ydata()[-1] for line in figure.axes[0].lines}

    return on_ranks(go)[0]


def test_the_lines_are_the_distances_of_real_runs():
    def after_two_steps(batch_size, **options):
        return flat(fit("stock", 1, data=lambda: loader(8, batch_size, **options), max_steps=2))

    ends = lines(type("Cost $1_$", (PlainSGD,), {})(), loader(8, 4), "drift.svg")
    one = after_two_steps(4)
    shuffled = after_two_steps(4, sampler=list(DistributedSampler(range(8), 1, 0)))  # Stock DDP on one device.
    doubled = after_two_steps(8)  # And on two.
    start = flat({"weights": PlainSGD().state_dict()})
    assert ends == pytest.approx(
        {
            "stock DDP": float((shuffled - doubled).norm() / shuffled.norm()),
            "stock DDP, batch divided by hand": 0,  # A plain mean over samples needs no more than that.
            "dpx_dp, global view": 0,
            "for scale, moved by training": float((one - start).norm() / one.norm()),
        },
        abs=1e-9,
    )
    assert ">Cost $1_$ on 2 devices" in Path("drift.svg").read_text()


def test_a_batch_that_cannot_be_divided_has_no_line_and_a_model_may_use_its_logger():
    def loss(self, batch):
        self.logger.experiment.add_text("note", "text")
        return PlainSGD.loss(self, batch)

    ends = lines(with_loss(loss)(), loader(10, 5), "drift.svg")
    assert list(ends) == ["stock DDP", "dpx_dp, global view", "for scale, moved by training"]
    assert "a multiple of 2" in Path("drift.svg").read_text()


def test_without_matplotlib_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ConfigurationError, match=r'pip install "\.\[plot\]"'):
        REPORT.plot()


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [({"path": "drift.txt"}, r"drift\.txt .* \.png"), ({"steps": 0}, "at least 1"), ({}, "has no model")],
)
def test_a_picture_that_cannot_be_made_is_refused_at_once(arguments, phrase):
    with pytest.raises(ConfigurationError, match=phrase):
        pickle.loads(pickle.dumps(REPORT)).plot(**arguments)
