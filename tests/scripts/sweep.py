"""A Hydra app that names its strategy, and never mentions the package inside its job."""

from pathlib import Path

import hydra
import lightning.pytorch as pl
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from torch.utils.data import DataLoader

import lightning_dpx  # noqa: F401

ConfigStore.instance().store("config", {"strategy": "dpx_ddp", "devices": 2})


class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, x):
        return (self.slope * x - 3 * x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@hydra.main(config_name="config", version_base="1.3")
def main(config):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    model, trainer = Line(), pl.Trainer(**config, accelerator="cpu", precision="64-true", max_epochs=1, **quiet)
    trainer.fit(model, DataLoader(torch.linspace(0, 1, 20), 5))
    folder = Path(HydraConfig.get().runtime.output_dir)
    (folder / f"slope-of-rank-{trainer.global_rank}.txt").write_text(f"{model.slope.item():.12f}\n")


if __name__ == "__main__":
    main()
