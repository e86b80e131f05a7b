"""Another project's Hydra app, which borrows the hardware and strategy groups.

python examples/hydra_app/train.py hardware.devices=2
python examples/hydra_app/train.py --multirun hardware.devices=1,2 strategy=ddp,dp
"""

from pathlib import Path

import hydra
import lightning.pytorch as pl
import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from torch.utils.data import DataLoader


class Line(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return (self.line(x) - (3 * x + 1)).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    pl.seed_everything(config.seed)
    model, trainer = Line(), hydra.utils.instantiate(config.trainer)
    trainer.fit(model, DataLoader(torch.randn(50, 1), batch_size=7, shuffle=True))
    folder = Path(HydraConfig.get().runtime.output_dir)
    (folder / f"slope-of-rank-{trainer.global_rank}.txt").write_text(f"{model.line.weight.item():.12f}\n")


if __name__ == "__main__":
    main()
