"""How far from the one-device run do stock DDP and dpx_ddp end? python examples/same_run.py"""

import logging
import warnings

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_dpx  # noqa: F401  Registers the strategies' names.


class Regression(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", F.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)


def run(strategy: str, devices: int) -> tuple[torch.Tensor, float]:
    pl.seed_everything(0, verbose=False)
    x = torch.randn(131, 8)
    y = x[:, :1].sin() + x[:, 1:2] * x[:, 2:3]
    model = Regression().double()
    trainer = pl.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=devices,
        precision="64-true",
        max_epochs=5,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    train, val = TensorDataset(x[:100], y[:100]), TensorDataset(x[100:], y[100:])
    trainer.fit(model, DataLoader(train, batch_size=15), DataLoader(val, batch_size=15))
    return nn.utils.parameters_to_vector(model.parameters()).detach(), float(trainer.callback_metrics["val_loss"])


logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")

if __name__ == "__main__":
    # The spawn variants return to this process, so that one script can compare several runs.
    runs = {"one device": run("auto", 1), "stock DDP": run("ddp_spawn", 2), "dpx_ddp": run("dpx_ddp_spawn", 2)}
    print(f"\n{'':<12}{'val_loss':>14}{'furthest weight from one device':>34}")
    for name, (weights, loss) in runs.items():
        print(f"{name:<12}{loss:>14.10f}{(weights - runs['one device'][0]).abs().max():>34.1e}")
