"""A project that uses LightningCLI. Its one change for dpx is the import.

python examples/lightning_cli.py fit --trainer.strategy dpx_ddp --trainer.devices 2 --trainer.max_epochs 3
python examples/lightning_cli.py fit --config examples/lightning_cli.yaml
"""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_dpx  # noqa: F401  Registers the strategies' names.


class Regression(pl.LightningModule):
    def __init__(self, dropout: float = 0.1, lr: float = 0.05) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.hparams["lr"])


class Points(pl.LightningDataModule):
    def __init__(self, batch_size: int = 32) -> None:
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader:
        x = torch.randn(200, 8)
        return DataLoader(TensorDataset(x, x[:, :1].sin()), self.batch_size, shuffle=True)


if __name__ == "__main__":
    cli = LightningCLI(Regression, Points, seed_everything_default=0)
    if cli.trainer.is_global_zero:
        print(f"result: {cli.trainer.callback_metrics['loss']:.6f}")
