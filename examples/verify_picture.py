"""Verify a small transformer with dropout and a token loss, and draw it: python examples/verify_picture.py [FILE]"""

import sys

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import lightning_dpx

PAD = 0
VOCABULARY = 128
WIDTH = 32


def sentence(number: int) -> Tensor:
    return torch.tensor(list(f"{'la ' * (number % 7)}{number} and one make {number + 1}.".encode()))


def pad(sentences: list[Tensor]) -> Tensor:
    return pad_sequence(sentences, batch_first=True, padding_value=PAD)


class DropoutTransformer(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(64, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.1, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def loss(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1] - 1
        inputs = self.tokens(tokens[:, :-1]) + self.positions.weight[:length]
        future = torch.ones(length, length, dtype=torch.bool, device=self.device).triu(1)
        logits = self.head(self.layer(inputs, future))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=PAD)

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.loss(tokens)

    def validation_step(self, tokens: Tensor) -> None:
        self.log("val_loss", self.loss(tokens))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    pl.seed_everything(0, verbose=False)
    train = DataLoader([sentence(number) for number in range(500)], batch_size=16, shuffle=True, collate_fn=pad)
    val = DataLoader([sentence(number) for number in range(500, 550)], batch_size=16, collate_fn=pad)
    report = lightning_dpx.verify(DropoutTransformer(), train, val_data=val, devices=4)
    print(report)
    path = sys.argv[1] if sys.argv[1:] else "verify.png"
    report.plot(path)
    print(f"Saved the picture to {path}")
