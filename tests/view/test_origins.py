"""Ranks that loop over a set of strings in different orders give the one-device run, or an error."""

import os

import pytest
import torch
import torch.nn.functional as F
from ranks import assert_all_fail, run_script
from torch import nn
from torch.utils.data import DataLoader
from toys import PlainSGD, assert_close, attempt, rows

from view.runs import GLOBAL, assert_all_match, run_all

SCALES = {"a": 0.5, "b": 3.0}


def keys():
    """As a set would give them."""
    return "ba" if os.environ.get("LOCAL_RANK") == "1" else "ab"


def data():
    fields = [{"a": y, "b": y if index % 3 == 0 else torch.tensor(-100), "x": x} for x, y, index in rows(14)]
    return DataLoader([{key: each[key] for key in (*keys(), "x")} for each in fields], 7)


class Heads(PlainSGD):
    def __init__(self, term):
        super().__init__()
        self.term, self.heads = term, {"a": self.body, "b": self.branch}

    def training_step(self, batch, batch_idx):
        out = {key: head(batch["x"]) for key, head in self.heads.items()}
        terms = {key: self.term(self, batch, out, key) for key in keys()}
        self.log_dict(dict(sorted(terms.items())))
        self.kept = {key: out[key].detach() * 2 for key in keys()}
        return sum(SCALES[key] * term for key, term in terms.items())

    def on_train_epoch_end(self):
        self.log("kept", self.kept["a"].sum())


TERMS = {
    "outputs and labels": lambda s, batch, out, key: F.cross_entropy(out[key], batch[key]),
    "labels": lambda s, batch, out, key: F.cross_entropy(out["a"] * 2, batch[key]),
    "weights": lambda s, batch, out, key: s.heads[key](batch["x"]).square().mean(),
    "numbers": lambda s, batch, out, key: (out["a"] * SCALES[key]).sin().mean(),
    "functions": lambda s, batch, out, key: {"a": torch.sin, "b": torch.cos}[key](out["a"]).mean(),
    "added in any order": lambda s, batch, out, key: sum(out[each] for each in keys()).square().mean(),
}


def test_sums_and_kept_tensors_are_matched_by_their_origin():
    cases = {name: lambda term=term: (Heads(term), data()) for name, term in TERMS.items()}
    assert_all_match(run_all("ddp", 2, cases, max_epochs=1), run_all("stock", 1, cases, max_epochs=1))


@pytest.mark.parametrize(
    ("term", "phrase"),
    [
        (lambda s, batch, out, key: torch.cat([out[each] for each in keys()], 1).cumsum(1).mean(), "PYTHONHASHSEED"),
        (lambda s, batch, out, key: out[key].median(), "out of step"),
    ],
    ids=["joined", "gathered"],
)
def test_what_cannot_be_matched_is_refused(term, phrase):
    assert_all_fail(attempt("ddp", 2, lambda: Heads(term), data, options=GLOBAL), phrase)


def test_layers_that_are_made_in_different_orders_are_refused():
    model = lambda: PlainSGD(nn.Sequential(nn.ModuleDict({key: nn.Linear(6, 6) for key in keys()})))  # noqa: E731
    assert_all_fail(attempt("ddp", 2, model), "different orders")


SCRIPT = """
import os, sys, torch
from toys import trainer
from view import test_origins as case

case.keys = lambda: "".join({"a", "b"})
model = case.Heads(case.TERMS["outputs and labels"])
fitted = trainer("ddp", 2, case.GLOBAL)
fitted.fit(model, case.data())
torch.save((model.state_dict(), os.environ.get("PYTHONHASHSEED")), f"{fitted.global_rank}.pt")
"""


@pytest.mark.slow
def test_a_real_launch_gives_the_one_device_run(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    run_script(tmp_path / "job.py", env={"PYTHONHASHSEED": "random"})
    (expected,) = attempt("stock", 1, lambda: Heads(TERMS["outputs and labels"]), data)
    weights, seed = torch.load("1.pt")
    assert_close(weights, expected.value["weights"])
    assert seed == "0"
