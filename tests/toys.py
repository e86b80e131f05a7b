"""Small models and datasets in float64, and runs of them to compare."""

import contextlib
import inspect
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ranks import outcomes, succeeded
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from lightning_dpx import DPXDataParallelStrategy, DPXDDPStrategy, DPXFSDPStrategy
from lightning_dpx.errors import ConfigurationError

TOLERANCE = 1e-9
GPU_BACKEND = "nccl"
SHARDS_ALL_IT_CAN = False  # pytest --fsdp
OPTIONS = {}  # For every strategy of a test. conftest.py puts the view here.
QUIET = {
    "accelerator": "cpu",
    "precision": "64-true",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


# What older versions of Lightning lack.
HAS = {
    "WeightAveraging": hasattr(pl.callbacks, "WeightAveraging"),
    "lottery ticket that resets pruned weights": "_orig" in inspect.getsource(pl.callbacks.ModelPruning._copy_param),
    "save_on_exception": hasattr(pl.callbacks.ModelCheckpoint(), "save_on_exception"),
    "val_check_interval in time": "_val_check_time_interval" in inspect.getsource(pl.loops._TrainingEpochLoop),
}


def require(feature):
    if not HAS[feature]:
        pytest.skip(f"Lightning {pl.__version__} has no {feature}")


def rows(count, seed=0):
    """Each row is (features, class, its own index)."""
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    return TensorDataset(features, torch.randint(3, (count,), generator=generator), torch.arange(count))


def loader(count=16, batch_size=8, **options):
    return DataLoader(rows(count), batch_size=batch_size, **options)


class Augmented(Dataset):
    def __init__(self, count):
        self.rows = rows(count)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y, _ = self.rows[index]
        return x + torch.randn(4, dtype=torch.float64) + np.random.rand() + random.random(), y, index


class Stream(IterableDataset):
    def __init__(self, dataset, indices=None):
        self.dataset, self.indices = dataset, range(len(dataset)) if indices is None else indices

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        own = self.indices[worker.id :: worker.num_workers] if worker else self.indices
        return (self.dataset[index] for index in own)


class Net(pl.LightningModule):
    """`middle` goes between two linear layers. `seen` lists the indices of each training step's rows."""

    def __init__(self, middle=None):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.body = nn.Sequential(nn.Linear(4, 6, bias=False), middle or nn.Identity(), nn.Tanh(), nn.Linear(6, 3))
            self.branch = nn.Linear(4, 3)
        self.double()
        self.seen = []

    def forward(self, x):
        return self.body(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        if isinstance(batch, list | tuple) and isinstance(batch[-1], torch.Tensor):
            self.seen.append(batch[-1].tolist())
        loss = self.loss(batch)
        if loss is not None:
            self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val", F.cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02, weight_decay=0.1)


class PlainSGD(Net):
    """Adam hides a gradient that is wrong by a constant factor. This does not."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)


def with_loss(loss, base=PlainSGD):
    return type("Model", (base,), {"loss": loss})


def trainer(kind="ddp", devices=1, options=None, **settings):
    settings = {**QUIET, "max_epochs": 2, **settings}
    options = {**OPTIONS, **(options or {})} if kind in ("ddp", "dp", "fsdp") else dict(options or {})
    if kind == "ddp" and SHARDS_ALL_IT_CAN:
        with contextlib.suppress(ConfigurationError):
            kind = DPXFSDPStrategy(**options) and "fsdp"
    if settings["accelerator"] == "cuda" and devices > torch.cuda.device_count():  # They share cards.
        options["parallel_devices"] = [torch.device("cuda", n % torch.cuda.device_count()) for n in range(devices)]
        devices = 1
    if settings["accelerator"] == "cuda" and kind in ("ddp", "fsdp"):
        options.setdefault("process_group_backend", GPU_BACKEND)
    classes = {"ddp": DPXDDPStrategy, "dp": DPXDataParallelStrategy, "stock ddp": pl.strategies.DDPStrategy}
    classes["fsdp"] = DPXFSDPStrategy
    return pl.Trainer(strategy="auto" if kind == "stock" else classes[kind](**options), devices=devices, **settings)


def report(fitted, model):
    return {
        "weights": {key: value.clone() for key, value in model.state_dict().items()},
        "metrics": {key: float(value) for key, value in fitted.callback_metrics.items()},
        "steps": fitted.global_step,
        "seen": getattr(model, "seen", None),
        "plan": getattr(fitted.strategy, "plan", None),
    }


def attempt(
    kind, devices, model=PlainSGD, data=loader, val=None, options=None, ckpt_path=None, callbacks=list, **settings
):
    """Fit on each rank. `model`, `data`, `val` and `callbacks` are called there."""

    def fit():
        fitted, module = trainer(kind, devices, options, callbacks=callbacks(), **settings), model()
        fitted.fit(module, data(), val and val(), ckpt_path=ckpt_path)
        return report(fitted, fitted.lightning_module)

    return outcomes(fit, devices if kind.endswith(("ddp", "fsdp")) else 1)


def fit(*args, **kwargs):
    """Rank 0's report, with its warnings and the rows that all ranks saw. The ranks must agree with each other."""
    results = succeeded(attempt(*args, **kwargs))
    first = results[0].value
    for other in results[1:]:
        assert_close(other.value["metrics"], first["metrics"], tolerance=0)
        weights = {key: value for key, value in other.value["weights"].items() if ".running_" not in key}
        assert_close(weights, {key: first["weights"][key] for key in weights}, tolerance=0)
    return {**first, "warnings": results[0].warnings, "by_rank": [result.value["seen"] for result in results]}


def assert_close(actual, expected, tolerance=TOLERANCE):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, equal_nan=True)


def assert_same(actual, expected):
    assert actual["steps"] == expected["steps"]
    assert_close(actual["weights"], expected["weights"])
    assert_close(actual["metrics"], expected["metrics"])


def assert_matches_stock(kind, devices, options=None, **setup):
    """The run agrees with stock Lightning on one device, and has nothing to warn about."""
    run = fit(kind, devices, options=options, **setup)
    assert_same(run, fit("stock", 1, **setup))
    assert run["warnings"] == []
    return run


def global_batches(run):
    """The indices of each step, where every rank had a slice."""
    if run["plan"].view == "global":
        assert all(own == run["seen"] for own in run["by_rank"])
        return run["seen"]
    return [[index for piece in pieces for index in piece] for pieces in zip(*run["by_rank"])]
