"""Fine-tune DistilBERT, with its dropout and the usual padding collator: python examples/fine_tune.py [--tiny]

It prints how far stock DDP and dpx_ddp end from one device, each on two ranks. It needs transformers, and downloads the
pretrained model once. With --tiny, a small model with random weights takes its place, and nothing is downloaded.
"""

import logging
import sys
import warnings

import lightning.pytorch as pl
import torch
import transformers
from torch.utils.data import DataLoader

import lightning_dpx  # noqa: F401  Registers the strategies' names.

NAME = "distilbert/distilbert-base-uncased"
PRAISE = [
    "The soup came hot and the bread was fresh.",
    "A quiet room with a fine view of the harbour.",
    "It works.",
    "The battery lasted the whole trip, with charge to spare.",
    "Friendly staff, and they remembered our names.",
    "I read it in one night and started again in the morning.",
    "Worth every penny.",
    "The train left on time and the seats were clean.",
    "Our kids ask to go back every weekend.",
    "Setting it up took five minutes.",
    "The best coffee in this part of town.",
]
COMPLAINTS = [
    "The soup was cold and so was the waiter.",
    "It broke on the second day.",
    "Our room faced the bins, and the window would not close.",
    "Never again.",
    "Support kept me waiting for an hour and then hung up.",
    "The plot goes nowhere, slowly.",
    "Half of the screws were missing from the box.",
    "Too loud, too crowded and far too expensive.",
    "The app forgets my password whenever it updates.",
    "They lost my luggage twice in one week.",
    "A waste of a good afternoon.",
]


def pretrained() -> tuple[torch.nn.Module, transformers.PreTrainedTokenizerBase]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
    return model, transformers.AutoTokenizer.from_pretrained(NAME)


def tiny() -> tuple[torch.nn.Module, transformers.PreTrainedTokenizerBase]:
    words = sorted({word.strip(".,") for text in PRAISE + COMPLAINTS for word in text.lower().split()})
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    config = transformers.DistilBertConfig(vocab_size=len(vocabulary), dim=16, hidden_dim=16, n_layers=2, n_heads=2)
    return transformers.DistilBertForSequenceClassification(config), transformers.BertTokenizer(vocab=vocabulary)


class Classifier(pl.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def training_step(self, batch: transformers.BatchEncoding) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02)


def run(strategy: str, devices: int, epochs: int = 1) -> torch.Tensor:
    """The weights after a fine-tune, as one vector."""
    pl.seed_everything(0, verbose=False)
    model, tokenizer = tiny() if "--tiny" in sys.argv else pretrained()
    samples = [
        {**tokenizer(text, return_token_type_ids=False), "label": label}
        for label, texts in enumerate([COMPLAINTS, PRAISE])
        for text in texts
    ]
    batch_size = 8 // devices if strategy == "ddp_notebook" else 8  # Stock DDP takes the size of one device.
    collator = transformers.DataCollatorWithPadding(tokenizer)
    module = Classifier(model).double()
    trainer = pl.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=devices,
        precision="64-true",
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(samples, batch_size, shuffle=True, collate_fn=collator))
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")

if __name__ == "__main__":
    torch.set_num_threads(1)  # Stock DDP's forked ranks would hang if OpenMP had started its threads.
    # The notebook variants fork their ranks, and return to this process. Each is compared with its own one-device run.
    stock = run("auto", 1)
    dpx = run("dpx_ddp_notebook", 1)
    gaps = {
        "no training": run("auto", 1, epochs=0) - stock,
        "stock DDP": run("ddp_notebook", 2) - stock,
        "dpx_ddp": run("dpx_ddp_notebook", 2) - dpx,
    }
    print(f"\n{'':<12}{'distance of the weights from one device':>40}")
    for name, gap in gaps.items():
        print(f"{name:<12}{gap.norm():>40.1e}")
