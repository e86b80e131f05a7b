"""A GAN with two optimizers and BatchNorm, and no flags: python examples/gan.py [DEVICES]

The noise comes from the dataset, where it is seeded per sample. Noise drawn in the step would differ by device count.
"""

import sys

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import lightning_dpx  # noqa: F401  Registers the strategies' names.


class Ring(Dataset):
    def __len__(self) -> int:
        return 500

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return F.normalize(torch.randn(2), dim=0) + 2, torch.randn(4)


class GAN(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 2))
        self.critic = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[Tensor]) -> None:
        real, noise = batch
        fake = self.generator(noise)
        generator_optimizer, critic_optimizer = self.optimizers()

        critic_loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
        critic_optimizer.zero_grad()
        self.manual_backward(critic_loss)
        critic_optimizer.step()

        generator_loss = F.softplus(-self.critic(fake)).mean()
        generator_optimizer.zero_grad()
        self.manual_backward(generator_loss)
        generator_optimizer.step()
        self.log_dict({"critic": critic_loss, "generator": generator_loss}, prog_bar=True)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(part.parameters(), lr=0.003) for part in (self.generator, self.critic)]


if __name__ == "__main__":
    pl.seed_everything(0)
    devices = int(sys.argv[1]) if sys.argv[1:] else 2
    trainer = pl.Trainer(
        strategy="dpx_ddp",
        accelerator="cpu",
        devices=devices,
        precision="64-true",
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(GAN(), DataLoader(Ring(), batch_size=33))
    if trainer.is_global_zero:
        print(f"\nresult: {trainer.callback_metrics['generator']:.12f} generator loss")
