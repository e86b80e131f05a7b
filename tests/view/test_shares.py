"""A rank does about its share of the arithmetic, keeps about its share of the activations, and seldom exchanges."""

import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from toys import PlainSGD, loader, trainer

from lightning_dpx.comm.group import Group
from lightning_dpx.comm.rank import Rank
from lightning_dpx.errors import Notes
from lightning_dpx.view import rng
from lightning_dpx.view.autograd import watching_autograd
from lightning_dpx.view.batch import from_unsliced
from lightning_dpx.view.layer_inputs import LayerInputs
from lightning_dpx.view.view import View
from view import test_models
from view.test_rules import sliced

RANKS = 3
ROWS = 24


class Mirror(Group):
    """The other ranks say what this one says, which is enough for counting."""

    size = RANKS

    def start(self, tag, value):
        return lambda: [value] * RANKS

    def swap_rows(self, tag, rows, sent, received):
        return rows.new_zeros(sum(received), *rows.shape[1:])


def cost(step, batch):
    """The arithmetic of a forward, and the bytes that it keeps for the backward."""
    kept = {}

    def keep(tensor):
        if not isinstance(tensor._base if tensor._base is not None else tensor, nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda each: each):
        step(batch)
    return counter.get_total_flops(), sum(storage.nbytes() for storage in kept.values())


def shares(step, batch):
    own = [each[: ROWS // RANKS].clone() for each in batch]
    view = View(Rank(Mirror(), torch.device("cpu"), None), Notes(speaks=False))
    view.policy.lengths.add(ROWS)
    view.policy.batch_sizes = (ROWS,)
    sliced_batch = [each.like(each.local.clone()) for each in from_unsliced(batch, [ROWS], view)]
    with LayerInputs(view).cutting(), watching_autograd(lambda: view):
        viewed = cost(step, sliced_batch)
    return [ours / slices for ours, slices in zip(viewed, cost(step, own))]


@pytest.mark.parametrize("name", ["VAE", "diffusion", "segmentation", "GAN"])
def test_own_models(name):
    model, _ = test_models.OWN[name]()
    step = (
        (lambda batch: model(batch[0]).sum()) if name == "GAN" else lambda batch: model.step(model, batch, *model.parts)
    )
    assert max(shares(step, next(iter(loader(ROWS, ROWS))))) <= 1.3


def test_latents_that_do_not_come_from_the_batch():
    generator = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))
    assert shares(lambda batch: generator(torch.randn(len(batch[0]), 8)).mean(), [torch.zeros(ROWS, 4)])[0] == 1


@pytest.mark.slow
def test_architectures_from_transformers():
    pytest.importorskip("transformers")
    batch = [torch.randn(ROWS, 8, 8, dtype=torch.float64), torch.randint(3, 30, (ROWS, 6))]
    found = {}
    for each in test_models.ARCHITECTURES:
        model, _ = test_models.from_transformers(*each)()
        model.parts[0].config.layerdrop = 0
        found[each[0]] = shares(lambda batch, model=model: model.step(model, batch, *model.parts), batch)
    assert [name for name, ratios in found.items() if max(ratios) > 1.3] == []


def test_a_draw_makes_only_this_ranks_numbers(monkeypatch):
    counts = []
    words = rng._on_host
    monkeypatch.setattr(rng, "_on_host", lambda key, first, count: counts.append(count) or words(key, first, count))
    for ranks in (2, 64):
        F.dropout(sliced(torch.ones(4 * ranks, 100), [4] * ranks, rank=1))
    assert counts == [202, 202]


def test_an_ordinary_step_has_one_exchange_as_on_slices(view):
    class Counting(PlainSGD):
        def training_step(self, batch, batch_idx):
            self.seen.append(self.trainer.strategy.group.exchanges)
            logits = self(batch[0])
            loss = F.cross_entropy(logits, batch[1]) + 0.1 * logits.square().mean()
            self.log_dict({"loss": loss, "accuracy": (logits.argmax(1) == batch[1]).float().mean()})
            return {"loss": loss, "logits": logits}

    def go():
        model = Counting()
        trainer("ddp", 2, max_epochs=1).fit(model, loader(40, 8))
        return model.seen[-1] - model.seen[-2]

    assert on_ranks(go, 2) == [1, 1]
