"""Evaluation on slices, where a batch has fewer rows than there are devices, and collectives on uneven slices."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from ranks import assert_all_fail, on_ranks, outcomes
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode
from toys import Net, PlainSGD, assert_matches_stock, attempt, loader, trainer, with_loss

from lightning_dpx import gather_batch


class Keeping(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.ids = {"transfer": [], "start": [], "step": [], "end": []}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.ids["transfer"] += batch[2].tolist()
        return batch

    def on_test_batch_start(self, batch, batch_idx):
        self.ids["start"] += batch[2].tolist()

    def test_step(self, batch):
        self.ids["step"] += batch[2].tolist()
        self.log("highest", gather_batch(batch[2]).max().double())
        self.log("sum", self.trainer.strategy.reduce(batch[2].sum(), reduce_op="sum").double())
        return batch[2]

    def on_test_batch_end(self, outputs, batch, batch_idx):
        self.ids["end"] += outputs.tolist()
        self.log("id", outputs.double().mean())

    def on_test_epoch_end(self):
        by_rank = [self.ids]
        if dist.is_initialized():
            by_rank *= dist.get_world_size()
            dist.all_gather_object(by_rank, self.ids)
        self.ids = {name: sorted(each for own in by_rank for each in own[name]) for name in self.ids}


def tested(kind, devices, model, data, **options):
    def go():
        module = model()
        (logs,) = trainer(kind, devices, options).test(module, data, verbose=False)
        return logs, module.ids

    return on_ranks(go, devices)


tested.__test__ = False


@pytest.mark.parametrize(("count", "batch_size", "devices"), [(4, 1, 2), (7, 5, 3)])
def test_a_rank_without_rows_runs_none_of_the_users_code(count, batch_size, devices):
    ((logs, ids),) = tested("stock", 1, Keeping, loader(count, batch_size))
    assert ids["step"] == list(range(count))
    assert tested("ddp", devices, Keeping, loader(count, batch_size)) == [(pytest.approx(logs), ids)] * devices


class Counting(pl.LightningModule):
    ids = 0

    def test_step(self, batch):
        ranks = torch.ones(())
        dist.all_reduce(ranks)
        self.ids += ranks.item()


def test_a_step_with_a_collective_of_its_own_still_runs_on_all_ranks():
    assert tested("ddp", 2, Counting, loader(3, 1), view="slice") == [({}, 6)] * 2


def test_a_collective_that_idle_ranks_could_not_expect_is_refused():
    model = type("Hidden", (Counting,), {"test_step": lambda self, batch: getattr(dist, "bar" + "rier".lower())()})
    results = outcomes(lambda: trainer("ddp", 2, {"view": "slice"}).test(model(), loader(1, 1)), 2)
    assert "leaves some ranks without rows" in results[0].error and results[1].status != 0


def test_monais_dice_counts_each_volume_once():
    from monai.metrics import DiceMetric

    class Segmenting(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.dice = DiceMetric()

        def test_step(self, batch):
            self.dice(*batch)

        def on_test_epoch_end(self):
            self.ids = self.dice.aggregate().item(), len(self.dice.get_buffer())

    masks = torch.rand(2, 7, 1, 4, 4, 4, generator=torch.Generator().manual_seed(0)) < 0.3
    data = DataLoader(TensorDataset(*masks), 3)
    ((_, (dice, _)),) = tested("stock", 1, Segmenting, data)
    assert [ids for _, ids in tested("ddp", 3, Segmenting, data)] == [(pytest.approx(dice), 7)] * 3


def test_the_projects_own_all_gather_on_uneven_slices_gets_the_cause_and_the_remedy():
    def loss(self, batch):
        dist.all_gather([torch.empty_like(batch[0]) for _ in range(2)], batch[0])
        return Net.loss(self, batch)

    results = attempt("ddp", 2, model=with_loss(loss), data=lambda: loader(15, 8))
    assert_all_fail(results, "all_gather needs one shape on every rank, and got [(4, 4), (3, 4)]", "gather_batch")


class CountingFlops(PlainSGD):
    def on_train_batch_start(self, batch, batch_idx):
        self.counter = FlopCounterMode(display=False).__enter__()

    def on_train_batch_end(self, *_):
        self.counter.__exit__(None, None, None)
        assert self.counter.get_total_flops() > 0


def in_step(self, batch):
    with FlopCounterMode(display=False):
        return Net.loss(self, batch)


@pytest.mark.parametrize("model", [CountingFlops, with_loss(in_step)], ids=["around", "within"])
def test_flops_can_be_counted(model, view, kind):
    assert_matches_stock(kind, 2, model=model, max_epochs=1)
