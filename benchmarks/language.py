"""A language model from transformers that times its optimizer steps."""

import time

import lightning.pytorch as pl
import torch
from torch import Tensor, nn


class Language(pl.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.times: list[float] = []

    def training_step(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.model(input_ids=tokens, labels=tokens).loss
        self.log("loss", loss)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.times.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], fused=True)

    def seconds_a_step(self, last_steps: int) -> float:
        return (self.times[-1] - self.times[-1 - last_steps]) / last_steps
