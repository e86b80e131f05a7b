"""Models of transformers under torch.compile, with lengths that change."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from toys import assert_same
from view.sharing import Model

from compiling.runs import assert_as_eager, fit

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

TOKENS = {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TOKENS, **SIZES, attention_dropout=0.1))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**TOKENS, **SIZES))


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TOKENS, n_embd=16, n_layer=1, n_head=2))


def padded(numbers):
    """Each batch has a length of its own."""
    numbers = torch.tensor(numbers)[:, None]
    length = 5 + int(numbers[0]) % 7
    mask = (torch.arange(length) < length - numbers % 3).long()
    return {"input_ids": (3 + (numbers * 5 + torch.arange(length) ** 2) % 17) * mask, "attention_mask": mask}


def of_tokens(model, batch):
    logits = model.lm(**batch).logits  # Its own loss is in float32.
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten(), ignore_index=0)


def tuning(lm, rows, batch_size):
    def make(compile):
        return Model(of_tokens, lambda: {"lm": compile(lm())}), DataLoader(range(rows), batch_size, collate_fn=padded)

    return make


@pytest.mark.parametrize(
    "lm", [llama, pytest.param(bert, marks=pytest.mark.soak), pytest.param(gpt2, marks=pytest.mark.soak)]
)
def test_changing_lengths_and_a_short_last_batch(lm):
    first, _ = assert_as_eager(tuning(lm, 23, 4), backend="eager", max_epochs=1)
    (stock,) = fit(tuning(lm, 23, 4), "stock", 1, "eager", max_epochs=1)
    assert len(first["graphs"]) <= len(stock["graphs"])
    assert first["runs"] == stock["runs"]
    assert first["gathers"] == []


def test_one_row_a_batch_with_changing_lengths():
    """Compiled, transformers always passes a mask, and attention draws in another order than it does eagerly."""
    setup = {"backend": "eager", "max_epochs": 1, "accumulate_grad_batches": 4}
    (one,), (two, _) = (fit(tuning(llama, 12, 1), "ddp", devices, **setup) for devices in (1, 2))
    assert two["plan"].loaders[0].verdict == "dealt"
    assert_same(two, one)
