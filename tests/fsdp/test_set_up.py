"""The units, the options, the plan, and models that are built on the meta device or sharded by hand."""

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from ranks import assert_all_fail, on_ranks, run_script
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from toys import QUIET, assert_close, assert_same, attempt, fit, loader, trainer

from fsdp.runs import Block, Deep, deep, seeded
from lightning_dpx import DPXDDPStrategy, DPXFSDPStrategy, verify
from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.fsdp import choosing
from lightning_dpx.strategies import memory
from lightning_dpx.sync.meta import initialize, require_set
from lightning_dpx.view import meter

SHORT = {"options": {"seed": 0}, "max_epochs": 1}


def units_of(model, option="auto"):
    given, sharded = choosing.wanted_units(model, DPXFSDPStrategy(shard_units=option).options.shard_units)
    return [(unit.name, unit.size) for unit in choosing.choose_units(model, sharded, given)]


def test_small_layers_are_grouped_and_a_very_large_block_is_split(monkeypatch):
    monkeypatch.setattr(choosing, "LEAST_ELEMENTS", 150)
    assert units_of(Deep()) == [("Deep", 1 + 25 + 2 * 92), ("blocks.2", 184), ("blocks.4", 110)]
    halves = nn.Sequential(*(nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20)) for _ in range(2)))
    assert [name for name, _ in units_of(halves)] == ["0.0", "0.1", "1.0", "1.1"]


@pytest.mark.parametrize("option", [Block, "Block", {Block}, ["fsdp.runs.Block"]])
def test_named_classes_are_units_of_their_own(option, monkeypatch):
    monkeypatch.setattr(choosing, "LEAST_ELEMENTS", 2**21)
    assert units_of(Deep(), option) == [("Deep", 26), *((f"blocks.{n}", 92) for n in range(5)), ("head", 18)]


def test_a_misspelled_class_gets_the_nearest():
    with pytest.raises(ConfigurationError, match=r"'Blok'.*Did you mean Block"):
        units_of(Deep(), "Blok")


@pytest.mark.parametrize(
    "options",
    [
        {"view": "slice"},
        {"micro_batch_size": 2},
        {"batch_norm": "per_device"},
        {"grad_compression": "bf16"},
        {"shard_units": 3},
    ],
)
def test_options_that_it_cannot_honour_are_refused_by_name(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        DPXFSDPStrategy(**options)
    with pytest.raises(ConfigurationError, match="needs the strategy dpx_fsdp"):
        DPXDDPStrategy(shard_units="Block")


def gather_results(self):
    torch.distributed.all_reduce(torch.ones(1))


def second_order(self, batch):
    (gradient,) = torch.autograd.grad(Deep.loss(self, batch), self.head.weight, create_graph=True)
    return gradient.square().sum()


@pytest.mark.parametrize(
    ("members", "phrase"),
    [
        ({"on_train_epoch_end": gather_results}, "a hook calls the collective all_reduce"),
        ({"loss": second_order}, "create_graph"),
        ({"loss": lambda self, batch: torch.func.grad(torch.sum)(torch.ones(2))}, "torch.func"),
    ],
)
def test_what_it_cannot_run_is_refused_before_the_first_update(members, phrase):
    model = deep(on_before_optimizer_step=lambda *_: pytest.fail("an update"), **members)
    assert_all_fail(attempt("fsdp", 2, seeded(model)), "dpx_fsdp", phrase, "dpx_ddp")


class Other(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        with torch.device("meta"):
            self.net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_by_name_in_the_other_namespace_and_from_forked_ranks():
    def run(strategy, devices):
        pl.seed_everything(0, verbose=False)
        pytorch_lightning.Trainer(strategy=strategy, devices=devices, max_epochs=1, **QUIET).fit(
            model := Other(), loader()
        )
        return model.state_dict()

    from lightning_dpx.pytorch_lightning import DPXFSDPStrategy as Forked

    (expected,) = on_ranks(lambda: run("dpx_fsdp", 1))
    assert_close(on_ranks(lambda: run("dpx_fsdp", 2), 2), [expected] * 2)
    assert_close(on_ranks(lambda: run(Forked(start_method="fork"), 2)), [expected])


# The meta device


class OnMeta(Deep):
    def build(self):
        self.blocks[3].up.weight = self.blocks[0].up.weight
        self.blocks.insert(1, nn.BatchNorm1d(5))

    def reset_parameters(self):
        nn.init.trunc_normal_(self.gain, 1, 0.1)
        nn.init.constant_(self.scalar, 0.9)
        nn.init.orthogonal_(self.head.weight)
        self.first.weight.data[0].zero_()

    def configure_optimizers(self):  # Adam would blow up the rounding in a bias that BatchNorm cancels.
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def on_meta(model=OnMeta):
    def make():
        with torch.device("meta"):
            return model()

    return make


def test_a_model_from_the_meta_device_is_the_same_under_every_strategy_and_resumes():
    def saver():
        return [
            pl.callbacks.ModelCheckpoint(
                ".", "step{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False
            )
        ]

    expected = fit("ddp", 1, on_meta(), callbacks=saver, enable_checkpointing=True, **SHORT)
    for kind, devices in (("fsdp", 3), ("ddp", 2), ("dp", 2)):
        assert_same(fit(kind, devices, on_meta(), **SHORT), expected)
    assert_same(fit("fsdp", 2, on_meta(), ckpt_path="step1.ckpt", **SHORT), expected)


def test_a_weight_that_nothing_initializes_is_refused():
    assert_all_fail(attempt("fsdp", 2, on_meta(Deep)), "gain, scalar came from the meta device", "reset_parameters")
    with torch.device("meta"):
        counting, measured = nn.Linear(2, 2), nn.Sequential(torchmetrics.MeanMetric())
        counting.register_buffer("mask", torch.ones(3, dtype=torch.bool))
    with pytest.raises(ConfigurationError, match="mask came from"):
        require_set(initialize(counting, 0), SoloGroup())
    with pytest.raises(ConfigurationError, match="The metric 0"):
        initialize(measured, 0)


def test_a_constructors_own_initialization_is_repeated_or_refused():
    class StartsAtZero(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(2, 2), nn.Linear(2, 2))
            self.set_weights()

        def set_weights(self):
            nn.init.zeros_(self[1].weight)

    class LikeTimm(StartsAtZero):
        init_weights = StartsAtZero.set_weights

    with pytest.raises(ConfigurationError, match=r"^1\.weight came from.*reset_parameters"):
        require_set(initialize(on_meta(StartsAtZero)(), 0), SoloGroup())
    require_set(initialize(model := on_meta(LikeTimm)(), 0), SoloGroup())
    assert model[0].weight.all() and not model[1].weight.any()


def test_layers_that_have_values_keep_them():
    model = OnMeta()
    before = {name: value.clone() for name, value in model.first.state_dict().items()}
    model.head = nn.Linear(5, 3, device="meta")
    require_set(initialize(model, 0), SoloGroup())
    assert_close(model.first.state_dict(), before, 0)
    assert_close(model.head.weight @ model.head.weight.T, torch.eye(3), 1e-6)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM"])
def test_transformers_get_their_own_initialization(name):
    architecture = getattr(pytest.importorskip("transformers"), name)
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = architecture.config_class(**sizes, intermediate_size=32, tie_word_embeddings=True)
    with torch.device("meta"):
        model = architecture(config)
    require_set(initialize(model, 0), SoloGroup())
    usual = architecture(config)
    assert_close(dict(model.named_buffers()), dict(usual.named_buffers()), 0)
    spreads = [{name: each.std().detach() for name, each in own.named_parameters()} for own in (model, usual)]
    assert_close(*spreads, 4e-3)


# configure_model


def by_hand(base, after=lambda self: None, **settings):
    def configure_model(self):
        if not self.seen:
            self.seen.append(0)
            for block in self.blocks[1:3]:
                fully_shard(block, mesh=self.device_mesh["data_parallel"], **settings)
            after(self)

    return type("ByHand", (base,), {"configure_model": configure_model, "on_train_start": lambda self: None})


def test_a_model_keeps_the_units_that_its_configure_model_has_made():
    def calls():
        fitted = trainer("fsdp", 2, {"seed": 0, "shard_units": "configured"}, max_epochs=1)
        fitted.fit(model := seeded(by_hand(Deep))(), loader())
        units = fitted.strategy.plan.sharded_units
        fitted.test(model, loader(), verbose=False)
        return model.state_dict(), units, type(model.blocks[1]) is Block

    assert_close(on_ranks(calls, 2), [(fit("ddp", 1, seeded(), **SHORT)["weights"], 2, True)] * 2)
    expected = fit("ddp", 1, on_meta(), **SHORT)
    for devices in (1, 3):
        assert_same(fit("fsdp", devices, on_meta(by_hand(OnMeta)), **SHORT), expected)


def test_a_configure_model_that_would_change_the_run_is_refused():
    half = by_hand(Deep, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert_all_fail(attempt("fsdp", 2, seeded(half)), "mp_policy", "bf16-mixed")
    drawn = by_hand(Deep, lambda self: self.blocks[1].up.reset_parameters())
    assert_all_fail(attempt("fsdp", 2, seeded(drawn)), "depend on the device count")


# The plan, and verify


def test_the_plan_has_the_memory_with_and_without_sharding(monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda *_: 15_000)
    plain, sharded = (fit(kind, 2, seeded(), **SHORT)["plan"] for kind in ("ddp", "fsdp"))
    weights, block = 8 * (25 + 5 * 92 + 18 + 1), 8 * 92
    for plan in (plain, sharded):
        assert (plan.memory_bytes, plan.sharded_memory_bytes) == (4 * (weights + 8), 2 * weights + 4 * 8 + 4 * block)
    assert 'With strategy="dpx_fsdp" it is 11.0kB' in plain.warnings[0]
    assert (sharded.warnings, sharded.sharded_units, plain.sharded_units) == ((), 8, 0)


def test_gathering_weights_does_not_count_as_replicated_work(monkeypatch):
    monkeypatch.setattr(meter, "_NEGLIGIBLE", 0)
    assert fit("fsdp", 2, seeded(), lambda: loader(4, 2), **SHORT)["plan"].warnings == ()


def test_verify_covers_it():
    result = verify(seeded()(), loader(9, 4), strategy="dpx_fsdp", shard_units="Block", steps=2, progress=False)
    assert result, result


class Huge(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(2**16, 2**16, bias=False, device="meta") for _ in range(64)))

    training_step, configure_optimizers = Deep.training_step, Deep.configure_optimizers

    def train_dataloader(self):
        return loader()


def test_dpx_plan_takes_a_model_of_any_size_from_the_meta_device(tmp_path):
    (tmp_path / "huge.yaml").write_text(f"defaults: [strategy: fsdp]\nmodel: {{_target_: {__name__}.Huge}}")
    arguments = ["--config-dir", ".", "--config-name", "huge", "+hardware.devices=8", "+hardware.accelerator=cpu"]
    output = " ".join(run_script("-m", "lightning_dpx", "plan", *arguments).split())
    assert "memory unsharded 4.40TB" in output and "memory with dpx_fsdp 618GB" in output
    assert "will not fit" in output and "Use more devices." in output
