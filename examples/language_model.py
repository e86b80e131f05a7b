"""A small language model on padded batches: python examples/language_model.py [DEVICES]

Slices hold different numbers of real tokens. The strategy reads that number from cross-entropy's graph, so every
token weighs the same on any device count.
"""

import sys

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import lightning_dpx  # noqa: F401  Registers the strategies' names.

PAD, VOCABULARY = 0, 128


def sentence(number: int) -> Tensor:
    return torch.tensor(list(f"{'la ' * (number % 7)}{number} and one make {number + 1}.".encode()))


def pad(sentences: list[Tensor]) -> Tensor:
    return pad_sequence(sentences, batch_first=True, padding_value=PAD)


class LanguageModel(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)
        self.recurrent = nn.GRU(32, 32, batch_first=True)

    def loss(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.recurrent(self.embedding(tokens[:, :-1]))[0])
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=PAD)

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.loss(tokens)

    def validation_step(self, tokens: Tensor) -> None:
        # Evaluation has no graph to read, so say what the value is a mean over.
        self.log("val_loss", self.loss(tokens), batch_size=int((tokens[:, 1:] != PAD).sum()))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    pl.seed_everything(0)
    train = DataLoader([sentence(number) for number in range(200)], batch_size=15, shuffle=True, collate_fn=pad)
    val = DataLoader([sentence(number) for number in range(200, 231)], batch_size=15, collate_fn=pad)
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
    trainer.fit(LanguageModel(), train, val)
    if trainer.is_global_zero:
        print(f"\nresult: {trainer.callback_metrics['val_loss']:.12f} nats a token")
