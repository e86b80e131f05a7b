"""Successive Trainer calls draw fresh numbers, which still do not depend on the device count."""

import random

import lightning.pytorch as pl
import pytest
import torch
from data.test_loaders import Splitting
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from ranks import on_ranks
from torch import nn
from toys import QUIET, Augmented, Net, PlainSGD, assert_close, loader, trainer


class Uncertain(PlainSGD):
    def predict_step(self, batch):
        return nn.functional.dropout(torch.ones(len(batch[0]), 32), training=True)


class Member(PlainSGD):
    def __init__(self):
        super().__init__()
        self.body[0].reset_parameters()


def distinct(values):
    return len({repr(value.tolist() if isinstance(value, torch.Tensor) else value) for value in values})


def named(name, devices=2, **settings):
    return pl.Trainer(strategy=name, devices=devices, **{**QUIET, "max_epochs": 1, **settings})


NAMES = pytest.mark.parametrize(("name", "processes"), [("dpx_ddp", 2), ("dpx_ddp_notebook", 1), ("dpx_dp", 1)])


@NAMES
@pytest.mark.parametrize("seeded", [False, True])
def test_monte_carlo_dropout_gives_five_passes(name, processes, seeded):
    def go():
        if seeded:
            pl.seed_everything(0)
        predicting = named(name)
        return [predicting.predict(Uncertain(), loader(4, 4))[0] for _ in range(5)]

    assert distinct(on_ranks(go, processes)[0]) == 5


@NAMES
def test_an_ensembles_members_and_the_draws_between_them_differ_on_any_device_count(name, processes):
    def go(name, devices):
        pl.seed_everything(0)
        draws, weights = [], []
        for _ in range(4):
            draws.append(random.uniform(0, 1))
            member = Member()
            named(name, devices).fit(member, torch.utils.data.DataLoader(Augmented(8), 4, shuffle=True))
            weights.append(member.body[0].weight.detach())
        return draws, weights

    alone = on_ranks(lambda: go("dpx_ddp", 1))[0]
    assert distinct(alone[0]) == distinct(alone[1]) == 4
    for rank in on_ranks(lambda: go(name, 2), processes):
        assert_close(rank, alone)


def order(fitted):
    model = PlainSGD()
    fitted.fit(model, loader(12, 12, shuffle=True))
    return model.seen[0]


def test_the_first_call_draws_what_it_always_has():
    assert on_ranks(lambda: order(trainer("ddp", 1, {"seed": 5})))[0] == [8, 0, 5, 3, 7, 1, 9, 10, 2, 11, 4, 6]


def test_seeding_again_repeats_the_calls():
    def go():
        runs = []
        for _ in range(2):
            pl.seed_everything(3)
            runs.append([order(trainer()), random.random(), order(trainer())])
        return runs

    first, second = on_ranks(go)[0]
    assert first == second
    assert first[0] != first[2]


def test_a_new_strategy_with_a_seed_repeats_its_run_and_not_the_users_draws():
    orders, draws = zip(*on_ranks(lambda: [(order(trainer("ddp", 1, {"seed": 5})), random.random()) for _ in "abc"])[0])
    assert (distinct(orders), distinct(draws)) == (1, 3)


@pytest.mark.parametrize("everything", [False, True])
def test_seeding_torch_alone_picks_the_pass(everything):
    def go():
        if everything:
            pl.seed_everything(0)
        predicting, passes = trainer(), []
        for seed in (1, 2, 3, 1, 2):
            torch.manual_seed(seed)
            passes.append(predicting.predict(Uncertain(), loader(4, 4))[0])
        return passes

    passes = on_ranks(go)[0]
    assert distinct(passes) == 3
    assert_close(passes[3:], passes[:2], tolerance=0)


@pytest.mark.parametrize(("name", "processes"), [("dpx_ddp", 2), ("dpx_ddp_notebook", 1)])
def test_the_tuner_gives_one_curve_and_leaves_later_draws_as_they_were(name, processes):
    def go(searches):
        pl.seed_everything(0)
        model, data = PlainSGD(nn.Dropout()), loader(12, 4, shuffle=True)
        found = [Tuner(named(name)).lr_find(model, data, num_training=3, update_attr=False) for _ in range(searches)]
        draw = random.random()
        named(name).fit(model, data)
        return [each.results["loss"] for each in found], (draw, dict(model.state_dict()))

    (first, second, third), after = on_ranks(lambda: go(3), processes)[0]
    assert first == second == third
    assert_close(after, on_ranks(lambda: go(0), processes)[0][1])


def test_setup_keeps_the_base_seed_and_configure_model_does_not():
    class Late(PlainSGD):
        def configure_model(self):
            self.drawn = torch.rand(()).item()

    def go():
        pl.seed_everything(7)
        calls = []
        for _ in range(3):
            data, model, fitted = Splitting(), Late(), trainer(max_epochs=1)
            fitted.fit(model, data)
            calls.append((data.val.indices, fitted.strategy.plan.seed, model.drawn))
        return calls

    splits, seeds, drawn = zip(*on_ranks(go)[0])
    assert (distinct(splits), set(seeds), distinct(drawn)) == (1, {7}, 3)


def test_only_a_resumed_fit_takes_the_calls_seed_from_the_checkpoint(tmp_path):
    def fit(devices, **options):
        model = Net()
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer("ddp", devices, callbacks=[saver], enable_checkpointing=True).fit(
            model, loader(12, 4, shuffle=True), **options
        )
        return dict(model.state_dict())

    def second_call():
        pl.seed_everything(0)
        trainer().validate(Net(), loader(), verbose=False)
        return fit(1)

    def passes():
        predicting = trainer()
        return [predicting.predict(Uncertain(), loader(4, 4), ckpt_path=tmp_path / "step=2.ckpt")[0] for _ in "ab"]

    unbroken = on_ranks(second_call)[0]
    entry = torch.load(tmp_path / "step=2.ckpt")["lightning_dpx"]
    assert entry["seed"] == 0 != entry["call_seed"]
    assert_close(on_ranks(lambda: fit(2, ckpt_path=tmp_path / "step=2.ckpt"), 2)[0], unbroken)
    assert distinct(on_ranks(passes)[0]) == 2
