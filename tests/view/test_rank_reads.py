"""In a step the world size is 1, and asking whether the rank is 0 keeps the global view."""

import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import get_rank, get_world_size
from torch.utils.checkpoint import checkpoint
from toys import loader

from lightning_dpx.step.asked_rank import AskedRank
from view.sharing import Model, assert_shared, run_cases
from view.test_cutting_again import mlp, with_mlp


def loss(model, batch):
    return F.cross_entropy(model.net(batch[0]), batch[1])


def after(action, loss=loss):
    def step(model, batch):
        action(model, batch)
        return loss(model, batch)

    return with_mlp(step)


def prints(model, batch):
    if model.global_rank == 0:
        model.seen.append(f"rank {model.global_rank}: {batch[0].mean()}")


def draws(model, batch):
    if not get_rank():
        model.seen.append(batch[0][torch.randint(8, ())])


def gathers_if_several(model, batch):
    z = model.net(batch[0])
    if dist.get_world_size() > 1 or model.trainer.world_size > 1:
        dist.all_gather([torch.empty_like(z) for _ in range(2)], z)
    return F.cross_entropy(z, batch[1]) * get_world_size()


def between_layers(model, batch):
    z = model.net[:3](batch[0])
    if model.trainer.is_global_zero:
        model.seen.append(z.max().item())
    return F.cross_entropy(model.net[3:](F.dropout(z)), batch[1]) + z.square().mean()


def checkpointed(model, batch):
    return F.cross_entropy(checkpoint(lambda x: model.net(x.sin()), batch[0], use_reentrant=False), batch[1])


class Hooked(Model):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        total = outputs["loss"].clone()
        if self.trainer.world_size > 1:
            dist.all_reduce(total)
        self.log("total", total / dist.get_world_size())


def test_the_run_is_that_of_one_device_and_the_work_is_shared_again():
    cases = {
        "prints": after(prints),
        "draws on rank 0": after(draws),
        "by local rank": after(lambda model, _: model.local_rank in (-1, 0) and model.seen.append(0)),
        "before a checkpoint": after(prints, checkpointed),
        "between layers": with_mlp(between_layers),
        "the world size": with_mlp(gathers_if_several),
        "in a hook": lambda: (Hooked(loss, lambda: {"net": mlp()}), loader()),
    }
    assert_shared(cases, others=[("ddp", 3)])


def samples(model, batch):
    if model.trainer.is_global_zero:
        model.seen.append(model.net[:2](batch[0]).sum().item())


def with_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    z = model.net(x)
    z.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    (slope,) = torch.autograd.grad(z.square().sum(), x, create_graph=True)
    return F.cross_entropy(z, batch[1]) + slope.square().mean()


def test_a_layer_that_only_rank_0_runs_leaves_the_run_as_it_is():
    cases = {
        "then the loss": after(samples),
        "then a barrier": after(lambda model, batch: (samples(model, batch), model.trainer.strategy.barrier())),
        "then torch's barrier": after(lambda model, batch: (samples(model, batch), dist.barrier())),
        "then another question": after(samples, between_layers),
        "then a gradient penalty": after(samples, with_penalty),
        "last of all": with_mlp(lambda model, batch: (loss(model, batch), samples(model, batch))[0]),
    }
    assert_shared(cases, most_share=1)


def test_code_that_makes_the_ranks_differ_takes_slices_and_names_its_line():
    def flips(model, batch):
        labels = batch[1].flip(0) if model.global_rank == 0 else batch[1]
        return F.cross_entropy(model.net(batch[0]), labels)

    cases = {
        "differs between the ranks": with_mlp(flips),
        "uses its global_rank": after(lambda model, _: [0, 1][model.global_rank]),
        "uses its rank": after(lambda *_: (rank := get_rank()) == 0 or rank * 2),
    }
    for phrase, run in run_cases(cases, "ddp", 2)[0].items():
        assert f"{phrase} (test_rank_reads.py:" in run["plan"].view_reason


@pytest.mark.parametrize(
    ("use", "only_tells_the_first"),
    [
        *((use, True) for use in ("r == 0", "0 != r", "not r", "r > 0", "r < 1", "r <= 0", "r in (-1, 0)")),
        *((use, False) for use in ("r", "r == 1", "r < 2", "r == 0 or r + 1", "r and 2 * r", "r and f'{r}'")),
        *((use, False) for use in ("r and {r}", "r and str(r)", "r and int(r)", "r and pickle.dumps(r)")),
    ],
)
def test_a_rank_tells_how_it_was_used(use, only_tells_the_first):
    rank = AskedRank(3)
    result = eval(use, {"r": rank, "pickle": pickle})
    assert rank.only_tells_the_first == only_tells_the_first
    assert result == eval(use, {"r": 3, "pickle": pickle}) or "pickle" in use
