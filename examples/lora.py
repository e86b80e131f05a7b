"""Teach Flan-T5 to rewrite dates with LoRA, and score what it generates: python examples/lora.py [devices] [--tiny]

The code is written for one device. On any number, the list of texts holds all of them, and the result is the same. It
needs transformers and peft, and downloads the pretrained model once. With --tiny, a small model with random weights
takes its place, and nothing is downloaded.
"""

import argparse
import datetime
import difflib
import random
import statistics

import lightning.pytorch as pl
import peft
import torch
import transformers
from torch.utils.data import DataLoader

import lightning_dpx  # noqa: F401  Registers the strategies' names.

NAME = "google/flan-t5-small"


def pretrained() -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase]:
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME), transformers.AutoTokenizer.from_pretrained(NAME)


def tiny() -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase]:
    sizes = {"vocab_size": 128, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).double(), transformers.ByT5Tokenizer()


def dates(tokenizer: transformers.PreTrainedTokenizerBase, count: int) -> list[transformers.BatchEncoding]:
    days = [datetime.date(1950, 1, 1) + datetime.timedelta(random.randrange(30_000)) for _ in range(count)]
    return [tokenizer(f"{day:%B} {day.day}, {day.year}", text_target=day.isoformat()) for day in days]


class DateWriter(pl.LightningModule):
    def __init__(self, model: transformers.PreTrainedModel, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
        super().__init__()
        lora = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", lora_alpha=32, lora_dropout=0.1, target_modules="all-linear")
        self.model = peft.get_peft_model(model, lora).train()
        self.tokenizer = tokenizer
        self.written: list[str] = []
        self.wanted: list[str] = []

    def training_step(self, batch: transformers.BatchEncoding) -> torch.Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: transformers.BatchEncoding) -> None:
        tokens = self.model.generate(input_ids=batch.input_ids, attention_mask=batch.attention_mask, max_new_tokens=12)
        self.written += self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        self.wanted += self.tokenizer.batch_decode(batch.labels.clamp(min=0), skip_special_tokens=True)

    def on_validation_epoch_end(self) -> None:
        pairs = list(zip(self.written, self.wanted))
        similarity = statistics.mean(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
        exact = sum(written == wanted for written, wanted in pairs)
        self.print(f"\n{similarity:.12f} similarity, and {exact} of {len(pairs)} dates right, such as {pairs[0][0]!r}")
        self.written, self.wanted = [], []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=3e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("devices", type=int, nargs="?", default=2)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()

    pl.seed_everything(0)
    model, tokenizer = tiny() if args.tiny else pretrained()
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    train = DataLoader(dates(tokenizer, 480), batch_size=16, shuffle=True, collate_fn=collator)
    val = DataLoader(dates(tokenizer, 40), batch_size=20, collate_fn=collator)
    trainer = pl.Trainer(
        strategy="dpx_ddp",
        accelerator="cpu" if args.tiny else "auto",
        devices=args.devices,
        precision="64-true" if args.tiny else "32-true",
        max_epochs=1,
        num_sanity_val_steps=-1,  # It gives the score before training.
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(DateWriter(model, tokenizer), train, val)
