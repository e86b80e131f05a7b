"""Models of transformers and peft do not prevent dealing."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from dealing.runs import dealt, note, same_run

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TOKENS = {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}


def llama_with_lora():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TOKENS, **SIZES, attention_dropout=0.1))
    model.gradient_checkpointing_enable()
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**TOKENS, **SIZES))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**TOKENS, **sizes, decoder_start_token_id=1))


class Tuning(pl.LightningModule):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.lm = make().double()
        self.made = []

    def training_step(self, tokens, batch_idx):
        note("train", self, batch_idx)
        logits = self.lm(input_ids=tokens, labels=tokens).logits  # Its own loss is in float32.
        self.log("loss", loss := torch.nn.functional.cross_entropy(logits[0], tokens[0]))
        return loss

    def validation_step(self, tokens, batch_idx):
        note("val", self, batch_idx)
        if self.lm.can_generate():
            self.made += self.lm.generate(input_ids=tokens, max_new_tokens=3, do_sample=True).tolist()
        else:
            self.made += self.lm(input_ids=tokens).logits.argmax(-1).tolist()

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1)

    def kept(self):
        return self.made


def rows(count):
    return DataLoader([3 + (torch.arange(3 + number * 5 % 7) * number) % 17 for number in range(count)], 1)


@pytest.mark.slow
@pytest.mark.parametrize("make", [llama_with_lora, bert, t5])
def test_training_and_generation_are_dealt(make):
    setup = {"data": lambda: rows(12), "val": lambda: rows(6), "accumulate_grad_batches": 4}
    run = same_run("ddp", 2, model=lambda: Tuning(make), **setup)
    assert dealt(run) == list(range(12))
    assert len(dealt(run, "val")) >= 5
    assert len(run["kept"]) == 12
