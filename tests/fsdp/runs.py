"""Small models with several units, and runs of many cases in one launch."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from toys import assert_close, loader
from view.runs import run_all

from lightning_dpx.shards import is_shard


class Block(nn.Module):
    def __init__(self, rate=0.2):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 7), nn.Linear(7, 5)
        self.drop = nn.Dropout(rate)

    def encode(self, h):
        return self.up(self.norm(h)).tanh()

    def forward(self, h):
        return h + self.down(self.drop(self.encode(h)))


class Deep(pl.LightningModule):
    """Its sizes are divided by neither 2 nor 3, and `gain` leaves some ranks without a row."""

    block = Block

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 5)
        self.blocks = nn.ModuleList(self.block() for _ in range(5))
        self.head = nn.Linear(5, 3)
        self.gain = nn.Parameter(torch.ones(1))
        self.scalar = nn.Parameter(torch.tensor(0.9))
        self.seen = []
        self.build()

    def build(self):
        pass

    def through(self, block, h):
        return block(h)

    def hidden(self, x):
        h = self.first(x)
        for block in self.blocks:
            h = self.through(block, h)
        return h

    def forward(self, x):
        return self.head(self.hidden(x)) * self.gain * self.scalar

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def on_train_start(self):
        is_sharded = self.trainer.world_size > 1 and "FSDP" in type(self.trainer.strategy).__name__
        assert is_shard(self.head.bias) == is_sharded

    def training_step(self, batch, batch_idx):
        if (loss := self.loss(batch)) is not None:
            self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", F.cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02, weight_decay=0.1)


def tie(self):
    self.blocks[3].up.weight = self.blocks[0].up.weight


def deep(**members):
    return type("Model", (Deep,), members)


def seeded(model=Deep):
    def make():
        torch.manual_seed(0)
        return model()

    return make


def case(batch_size=7, **members):
    """Batches of 7, 7 and 1 rows, and a validation."""
    return lambda: (deep(**members)(), loader(2 * batch_size + 1, batch_size, shuffle=True), loader(5, 4))


def assert_cases_match(cases, devices=3, tolerance=1e-9, **settings):
    """Each equals one dpx_ddp device in weights, logs and what rank 0 has put into `seen`."""
    (expected,) = run_all("ddp", 1, cases, **settings)
    by_rank = run_all("fsdp", devices, cases, **settings)
    wrong = {}
    for name, reference in expected.items():
        try:
            for run in (reference, *(runs[name] for runs in by_rank)):
                assert isinstance(run, dict), run
                assert (run["steps"], run["warnings"]) == (reference["steps"], [])
                assert_close([run["weights"], run["metrics"]], [reference["weights"], reference["metrics"]], tolerance)
            assert_close(by_rank[0][name]["seen"], reference["seen"], tolerance)
        except AssertionError as error:
            wrong[name] = str(error)[-1200:]
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    return by_rank[0]
