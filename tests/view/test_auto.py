"""view="auto": code for one device gets the one-device run, and code for ranks what it gets on slices."""

import functools
import os
import random
import warnings
from types import FunctionType
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics as tm
from ranks import assert_all_fail, on_ranks, outcomes
from torch import nn
from torch.distributed import all_reduce
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from toys import Net, PlainSGD, assert_matches_stock, assert_same, fit, loader, report, rows, trainer, with_loss

from lightning_dpx import DPXError, DPXWarning
from lightning_dpx.adapter.framework import LightningFramework

CALLS = []


class Stateful(PlainSGD):
    """It keeps state in every way that a step which ran twice would show. `trouble` comes after all that."""

    def __init__(self, trouble=lambda *_: None, width=6):
        super().__init__()
        torch.manual_seed(0)
        self.body[1] = nn.Sequential(nn.Linear(6, width), nn.Dropout(0.2), nn.Linear(width, 6), nn.BatchNorm1d(6))
        self.double()
        self.trouble, self.calls, self.nested, self.mean = trouble, 0, {"sizes": []}, tm.MeanMetric()
        self.register_buffer("steps", torch.zeros(()))

    def loss(self, batch):
        self.calls += 1
        self.steps += 1
        self.nested["sizes"].append(len(batch[0]))
        CALLS.append(None)
        self.mean.update(batch[2])
        batch[0].mul_(0.5)
        loss = super().loss(batch)
        result = self.trouble(self, batch, loss)
        return loss if result is None else result

    def on_train_epoch_end(self):
        self.log_dict(
            {"calls": 1.0 * self.calls, "sizes": 1.0 * len(self.nested["sizes"]), "mean": self.mean.compute()}
        )
        self.log("global calls", 1.0 * len(CALLS))


class Helper:
    def rank_of(self, module):
        return module.trainer.global_rank


def box_count(self, batch, loss):
    count = torch.tensor(float(len(batch[0])))
    all_reduce(count)
    return loss * count / 10


def negatives(self, batch, loss):
    own = self(batch[0])
    others = self.all_gather(own, sync_grads=True).flatten(0, 1)
    return F.cross_entropy(own @ others.T, torch.arange(len(own)) + dist.get_rank() * len(own))


def fails_on_one_rank(self, batch, loss):
    if self.kept_rank == 1 and type(batch[0]) is not torch.Tensor:
        raise TypeError("It wants a plain tensor.")


def scripted(self, batch, loss):
    return loss + torch.jit.trace(torch.tanh, torch.ones(1))(self(batch[0])).mean()


def with_fallback(self, batch, loss):
    try:
        return loss * bool(batch[0].data_ptr())
    except RuntimeError:
        return 2 * loss


class KeptRank(Stateful):
    def setup(self, stage):
        self.kept_rank = self.global_rank


class Manual(Stateful):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        Helper().rank_of(self)


class Evaluator:
    def merge(self, values):
        everything = [None] * dist.get_world_size()
        dist.all_gather_object(everything, values)
        return [value for own in everything for value in own]


class Gathering(Stateful):
    def on_validation_epoch_start(self):
        self.ids, self.evaluator = [], Evaluator()

    def validation_step(self, batch, batch_idx):
        self.ids += batch[2].tolist()

    def on_validation_epoch_end(self):
        self.log("ids", 1.0 * len(self.evaluator.merge(self.ids)))


class Transferring(Stateful):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch[0].data_ptr()
        return batch


def collated(samples):
    """The strategy cannot know that it is the default."""
    return default_collate(samples)


def sharded():
    return DataLoader(rows(16), 4, sampler=DistributedSampler(rows(16), 2, int(dist.get_rank())))


# The model, its loader, and words of the reason.
FOR_SLICES = {
    "a collective": (lambda: Stateful(box_count), loader, "all_reduce"),
    "labels by rank": (lambda: Stateful(negatives), loader, "uses its rank (test_auto.py:"),
    "the rank, in a helper": (lambda: Stateful(lambda s, b, loss: loss + Helper().rank_of(s)), loader, "global_rank"),
    "a kept rank": (lambda: KeptRank(lambda s, b, loss: loss * (1 + s.kept_rank)), loader, "losses differ"),
    "a log by a kept rank": (
        lambda: KeptRank(lambda s, b, _: s.log("x", b[0].mean()) if s.kept_rank == 0 else None),
        loader,
        "different sums",
    ),
    "rows kept by a kept rank": (
        lambda: KeptRank(lambda s, b, _: setattr(s, "last", b[0]) if s.kept_rank == 0 else None),
        loader,
        "only some ranks keep",
    ),
    "a failure on one rank": (lambda: KeptRank(fails_on_one_rank), loader, "wants a plain tensor"),
    "a caught failure": (lambda: Stateful(with_fallback), loader, "data_ptr"),
    "TorchScript": (lambda: Stateful(scripted), loader, "past Python"),
    "after an optimizer step": (Manual, loader, "global_rank"),
    "a collective at the epoch's end": (Gathering, loader, "all_gather_object (test_auto.py:"),
    "a transfer hook": (Transferring, loader, "data_ptr"),
    "sharded": (Stateful, lambda: sharded, "shards the train loader"),
}


def run(model, data, view, devices=2, **settings):
    CALLS.clear()
    fitted, module = trainer("ddp", devices, {"view": view, "seed": 0}, **settings), model()
    train = data()
    if callable(train):  # It needs the process group.
        module.train_dataloader, train = train, None
    module.val_dataloader = lambda: loader(6, 6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted.fit(module, train)
    return report(fitted, module) | {"warnings": [str(each.message) for each in caught if each.category is DPXWarning]}


@pytest.mark.slow
def test_code_for_ranks_gets_the_run_of_slices_and_its_first_step_counts_once():
    def all_cases():
        return {
            name: [run(model, data, view, max_epochs=1) for view in ("auto", "slice")]
            for name, (model, data, _) in FOR_SLICES.items()
        }

    by_rank = on_ranks(all_cases, 2, timeout=200)
    assert "draws random numbers" in by_rank[0]["a collective"][0]["warnings"][0]
    for runs in by_rank:
        for name, (auto, slices) in runs.items():
            assert FOR_SLICES[name][2] in auto["plan"].view_reason, name
            assert auto["plan"].view == "slice"
            assert_same(auto, slices)
            assert auto["seen"] == slices["seen"], name
            assert [auto["metrics"][key] for key in ("calls", "sizes", "global calls")] == [2, 2, 2], name
        assert runs["a collective at the epoch's end"][0]["metrics"]["ids"] == 6


class Friendly(Stateful):
    """None of this is written for ranks."""

    def configure_optimizers(self):
        assert self.trainer.world_size
        return super().configure_optimizers()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0:
            self.calls += 0

    def on_validation_epoch_end(self):
        if self.global_rank == 0:
            self.log("first", 1.0, rank_zero_only=True)
        dist.barrier()
        self.log("reduced", self.trainer.strategy.reduce(torch.tensor(3.0), reduce_op="sum"))


def test_asking_whether_it_is_the_first_rank_keeps_the_global_view():
    def model():
        return Friendly(lambda s, b, _: s.seen.append(b[0].max().item()) if s.trainer.is_global_zero else None)

    two, one = (on_ranks(lambda count=count: run(model, loader, "auto", count), count)[0] for count in (2, 1))
    assert (two["plan"].view, two["plan"].evaluation_view, two["warnings"]) == ("global", "global", [])
    assert_same(two, one)


class Shared(PlainSGD):
    """Training and validation add to one metric, and only validation is written for ranks."""

    def __init__(self):
        super().__init__()
        self.total = tm.SumMetric()

    def loss(self, batch):
        self.total.update(batch[2])
        return super().loss(batch)

    def validation_step(self, batch, batch_idx):
        self.total.update(batch[2] + 0 * self.global_rank)

    def on_train_epoch_end(self):
        self.log("total", self.total.compute())


def test_training_and_evaluation_choose_apart_and_metrics_count_each_row_once():
    def go():
        fitted, model = trainer("ddp", 2, {"view": "auto"}), Shared()
        fitted.fit(model, loader(), loader(6, 6))
        return fitted.strategy.plan, float(fitted.callback_metrics["total"]), float(model.total.compute())

    for plan, logged, afterwards in on_ranks(go, 2):
        assert (plan.view, plan.evaluation_view) == ("global", "slice")
        assert "in validation slices, because the step uses its global_rank" in str(plan)
        assert logged == afterwards == 2 * (120 + 15)


def late(trouble):
    return lambda: Stateful(lambda s, *args: trouble(s, *args) if s.global_step == 1 else None)


def late_data():
    return loader(32, 8, collate_fn=collated)


def test_a_late_read_of_the_rank_is_said_and_the_run_goes_on_with_slices():
    reads_rank = late(lambda s, b, loss: loss + 0 * Helper().rank_of(s))
    finished = on_ranks(lambda: run(reads_rank, late_data, "auto", max_epochs=1), 2)[0]
    assert list(map(len, finished["seen"])) == [8, 8, 4, 4]
    assert "goes on with slices, because the step uses its global_rank" in finished["warnings"][0]


class Stateless(PlainSGD):
    """From its second step on, it runs `trouble`. It halves its batch in place, which a second run would repeat."""

    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    def training_step(self, batch, batch_idx):
        batch[0].mul_(0.5)
        loss = self.loss(batch)
        return self.trouble(self, batch, loss) if batch_idx else loss


@pytest.mark.parametrize("trouble", [box_count, scripted])
def test_a_late_failure_runs_again_on_slices_only_if_that_counts_nothing_twice(trouble):
    def go():
        stateless = [run(lambda: Stateless(trouble), lambda: loader(32), view) for view in ("auto", "slice")]
        with pytest.raises(DPXError, match=r'count it twice.*view="slice"'):
            run(late(trouble), late_data, "auto")
        return stateless

    auto, slices = on_ranks(go, 2)[0]
    assert "goes on with slices" in auto["warnings"][0]
    assert_same(auto, slices)


class Hidden(PlainSGD):
    """No reading of its code shows the collective."""

    operation = dist.ReduceOp.SUM

    def on_train_epoch_end(self):
        getattr(dist, "all_" + "reduce")(torch.tensor(len(self.seen)), self.operation)


def test_a_collective_that_would_count_rows_twice_is_refused():
    def go():
        for model, view in ((Hidden, "auto"), (Hidden, "global"), (lambda: Stateful(box_count), "global")):
            with pytest.raises(DPXError, match=r'collective all_reduce.*view="slice"'):
                run(model, loader, view)
        return run(type("Highest", (Hidden,), {"operation": dist.ReduceOp.MAX}), loader, "auto")["plan"].view

    assert on_ranks(go, 2) == ["global"] * 2


def test_a_collective_that_the_sanity_check_shows_chooses_slices_in_time():
    model = type(
        "Model", (PlainSGD,), {"on_validation_epoch_end": Hidden.on_train_epoch_end, "operation": Hidden.operation}
    )
    plan = on_ranks(lambda: run(model, loader, "auto", num_sanity_val_steps=1), 2)[0]["plan"]
    assert (plan.view, plan.evaluation_view) == ("slice", "slice")


def test_a_project_whose_name_begins_like_lightnings_is_no_library():
    step = FunctionType(box_count.__code__, {**globals(), "__name__": "lightning_module"})
    plan = on_ranks(lambda: run(lambda: Stateful(step), loader, "auto", max_epochs=1), 2)[0]["plan"]
    assert "all_reduce" in plan.view_reason


@pytest.mark.parametrize("stage", ["train", "validation"])
def test_files_by_rank_hold_each_row_once(stage, tmp_path):
    def step(self, batch, batch_idx):
        self.kept.append(batch[2])
        return self.loss(batch)

    def start(self):
        self.kept = []

    def end(self):
        torch.save(torch.cat(self.kept), tmp_path / f"{dist.get_rank()}.pt")

    hooks = {f"on_{stage}_epoch_start": start, f"on_{stage}_epoch_end": end, "loss": Net.loss}
    model = type("Saving", (PlainSGD,), hooks | {"training_step" if stage == "train" else "validation_step": step})
    on_ranks(lambda: run(model, lambda: loader(6, 6), "auto", max_epochs=1), 2)
    assert [torch.load(tmp_path / f"{rank}.pt").tolist() for rank in (0, 1)] == [[0, 1, 2], [3, 4, 5]]


def test_printing_the_rank_at_a_training_epochs_end_keeps_the_global_view():
    class Printing(PlainSGD):
        def on_train_epoch_end(self):
            print(f"rank {self.global_rank} has ended epoch {self.current_epoch}")
            self.log("weight", torch.sum(self.branch.weight))

    assert on_ranks(lambda: run(Printing, loader, "auto", max_epochs=1), 2)[0]["plan"].view == "global"


def test_a_checkpoint_keeps_its_view(tmp_path):
    def go():
        views = []
        for view in ("slice", "auto"):
            first = trainer("ddp", 1, {"view": view}, max_epochs=1)
            first.fit(Net(), loader())
            first.save_checkpoint(tmp_path / "saved.ckpt")
            second = trainer("ddp", 1, {"view": "auto"})
            second.fit(Net(), loader(), ckpt_path=tmp_path / "saved.ckpt")
            views.append((second.strategy.plan.view, second.strategy.plan.view_reason))
        return views

    assert on_ranks(go) == [[("slice", "the checkpoint was written on slices"), ("global", "")]]


def test_the_check_on_slices_speaks_only_where_the_gradient_differs():
    def centred(samples):
        x, *rest = default_collate(samples)
        return [x - x.mean(0), *rest]

    def hidden(self, batch):
        return {"loss": Net.loss(self, batch).sqrt(), "loss_weight": len(batch[0])}

    cases = {
        "exact": (lambda: PlainSGD(nn.BatchNorm1d(6)), lambda: loader(collate_fn=collated)),
        "a collator": (PlainSGD, lambda: loader(collate_fn=centred)),
        "times len": (with_loss(lambda s, b: Net.loss(s, b) * len(b[0])), loader),
        "under loss_weight": (type("Model", (PlainSGD,), {"training_step": lambda s, b, _: hidden(s, b)}), loader),
    }
    runs = on_ranks(lambda: {name: run(*case, "slice", max_epochs=1) for name, case in cases.items()}, 2)[0]
    said = {name: ["run as two slices" in each for each in own["warnings"]] for name, own in runs.items()}
    assert said == {"exact": [], "a collator": [True], "times len": [True], "under loss_weight": [True]}
    assert runs["exact"]["seen"] == [[0, 1, 2, 3], [8, 9, 10, 11]]


class Flipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


flip = Flipped.apply


def test_a_custom_function_keeps_its_backward_however_it_is_called():
    """Under torch 2.14, the one that was bound early takes slices."""
    for call in (flip, lambda x: Flipped.apply(x)):
        model = with_loss(lambda self, batch, call=call: F.cross_entropy(call(self(batch[0])), batch[1]))
        run = assert_matches_stock("ddp", 2, {"view": "auto"}, model=model, max_epochs=1)
    assert run["plan"].view == "global"


@pytest.mark.parametrize("kind", [ConnectionError, RuntimeError])
def test_a_passing_error_in_the_first_step_is_raised(kind, tmp_path):
    def once(self, batch, loss):
        if self.kept_rank == 1 and not os.path.exists(tmp_path / "failed"):
            (tmp_path / "failed").touch()
            raise kind("the server is away")

    results = outcomes(lambda: run(lambda: KeptRank(once), loader, "auto"), 2)
    assert f"{kind.__name__}: the server is away" in results[1].error
    assert results[0].status != 0


def test_an_error_of_the_users_own_shows_the_global_batch():
    def wants_five_rows(self, batch, loss):
        raise ValueError(f"{len(batch[0])} rows")

    assert_all_fail(outcomes(lambda: run(lambda: Stateful(wants_five_rows), loader, "auto"), 2), "ValueError: 8 rows")


def test_batches_of_one_row_take_one_snapshot_a_stage(monkeypatch):
    def go():
        snapshots = mock.create_autospec(LightningFramework.snapshot, side_effect=LightningFramework.snapshot)
        monkeypatch.setattr(LightningFramework, "snapshot", snapshots)
        run(PlainSGD, lambda: loader(4, 1), "auto")
        return [call.args[1] for call in snapshots.call_args_list]

    assert on_ranks(go, 2) == [["training_step", "validation_step"]] * 2


STEPS = 0


class OwnState(PlainSGD):
    def __init__(self, trouble=lambda *_: None):
        super().__init__()
        self.trouble, self.counts, self.draws = trouble, np.zeros(1), []
        self.generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

    def training_step(self, batch, batch_idx):
        global STEPS
        STEPS += 1
        self.counts += 1
        self.draws.append([generator.random() for generator in self.generators])
        self.trouble(batch)
        return self.loss(batch)

    def on_train_end(self):
        self.seen = [STEPS, self.counts.item(), self.draws]


def test_a_repeated_step_and_the_check_on_slices_leave_generators_arrays_and_globals_alone():
    needs_memory = functools.partial(OwnState, lambda batch: batch[0].data_ptr())
    expected = fit("stock", 1, model=OwnState)["seen"]
    assert expected[:2] == [4, 4]
    assert fit("ddp", 2, model=needs_memory, options={"view": "auto"})["by_rank"] == [expected] * 2


class Delegating:
    def __init__(self, callback):
        self.callback = callback

    def __getattr__(self, name):
        return getattr(self.callback, name)


class Wrapping(pl.Callback):
    @functools.wraps(pl.Callback.on_train_batch_end)
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.seen.append((outputs["rows"].tolist(), batch[2].tolist()))


def mocked():
    callback = mock.Mock(spec=pl.Callback, state_key="mock")
    callback.on_train_batch_end.side_effect = functools.partial(Wrapping.on_train_batch_end, callback)
    return callback


@pytest.mark.parametrize("callback", [Wrapping, mocked, mock.Mock, lambda: Delegating(Wrapping())])
def test_callbacks_of_any_make_get_what_they_get_under_stock(callback):
    model = type("Model", (PlainSGD,), {"training_step": lambda s, b, _: {"loss": s.loss(b), "rows": b[2]}})
    setup = {"model": model, "callbacks": lambda: [callback()], "max_epochs": 1}
    assert fit("ddp", 2, options={"view": "auto"}, **setup)["seen"] == fit("stock", 1, **setup)["seen"]


def test_dpx_dp_runs_the_step_once_and_takes_replicas_when_it_must():
    setup = {"options": {"view": "auto", "seed": 0}, "max_epochs": 1}
    run = fit("dp", 3, model=Stateful, **setup)
    assert_same(run, fit("ddp", 1, model=Stateful, **setup))
    assert run["metrics"]["global calls"] == 2

    model = with_loss(lambda s, b: Net.loss(s, b) + 0 * b[0].data_ptr())
    run = fit("dp", 2, model=model, **setup)
    assert_same(run, fit("stock", 1, model=model, max_epochs=1))
    assert run["seen"] == [list(range(start, start + 4)) for start in (0, 4, 8, 12)]
