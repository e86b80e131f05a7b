"""The picture shows measured distances, and the user's words as they are."""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from toys import PlainSGD, fit, loader

from lightning_dpx import Verification, verify
from lightning_dpx.errors import ConfigurationError

REPORT = Verification(agrees=True, devices=2, steps=3, precision="float64")


def flat(run):
    return torch.cat([each.flatten() for each in run["weights"].values()])


def test_the_lines_are_the_distances_of_real_runs():
    def go():
        report = verify(type("Cost $1_$", (PlainSGD,), {})(), loader(8, 4), view="slice")
        figure = report.plot("drift.svg", steps=2)
        assert figure._repr_png_().startswith(b"\x89PNG")
        return [(list(line.get_xdata()), list(line.get_ydata())) for line in figure.axes[0].lines]

    (steps, stock), (_, dpx), (_, moved) = on_ranks(go)[0]
    one = flat(fit("stock", 1, data=lambda: loader(8, 4), max_steps=2))
    doubled = flat(fit("stock", 1, data=lambda: loader(8, 8), max_steps=2))  # What stock DDP does on two devices.
    start = flat({"weights": PlainSGD().state_dict()})
    assert steps == [1, 2]
    assert moved[-1] == pytest.approx(float((one - start).norm() / one.norm()), abs=1e-9)
    assert stock[-1] == pytest.approx(float((one - doubled).norm() / one.norm()), abs=1e-9)
    assert max(dpx) < 1e-9 < min(stock)
    assert ">Cost $1_$ on 2 devices" in Path("drift.svg").read_text()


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
