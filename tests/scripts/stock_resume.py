"""Resume the checkpoint in argv[1] with lightning_dpx made unimportable."""

import sys

import lightning.pytorch as pl
import torch
from torch import nn

sys.modules["lightning_dpx"] = None


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Identity(), nn.Tanh(), nn.Linear(6, 3))
        self.branch = nn.Linear(4, 3)

    def training_step(self, batch):
        return self.body(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.load(sys.argv[1], weights_only=True)
trainer = pl.Trainer(accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(16, 4), 8), ckpt_path=sys.argv[1])
assert trainer.optimizers[0].param_groups[0]["fused"] is None
print("resumed to step", trainer.global_step)
