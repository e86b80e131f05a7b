"""transformers' generate() gives the one-device tokens, shares its work, and seldom exchanges."""

import pytest
import torch
from ranks import on_ranks
from torch.utils.data import DataLoader
from toys import assert_same

from view.sharing import Model, assert_shared, run_cases

transformers = pytest.importorskip("transformers")

PAD, END, WORDS = 0, 2, 12
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 8, "top_p": 0.9, "repetition_penalty": 1.2}
WAYS = {
    "greedy": {},
    "sampling": SAMPLING | {"num_return_sequences": 2, "no_repeat_ngram_size": 2},
    "static cache": SAMPLING | {"cache_implementation": "static"},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beams, static cache": {"num_beams": 2, "do_sample": True, "cache_implementation": "static"},
}
TOKENS = {"vocab_size": WORDS, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": END}


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        **TOKENS, **sizes, num_hidden_layers=1, attention_dropout=0.1, initializer_range=0.3
    )
    return transformers.LlamaForCausalLM(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**TOKENS, **sizes, decoder_start_token_id=1))


def left_padded(numbers):
    numbers = torch.tensor(numbers)[:, None]
    mask = (torch.arange(5) >= numbers % 3).long()
    return {"input_ids": (3 + (numbers * 5 + torch.arange(5) ** 2) % 9) * mask, "attention_mask": mask}


class Generating(Model):
    def __init__(self, make, way):
        super().__init__(None, lambda: {"lm": make()})
        self.way = way

    def generate(self, batch, tokens):
        group = self.trainer.strategy.group
        before = getattr(group, "exchanges", 0)
        made = self.lm.generate(**batch, **self.way, max_new_tokens=tokens)
        rows = [[int(token) for token in made[row]] for row in range(len(made))]
        assert rows == made.tolist() == [row.tolist() for row in made]
        self.seen.append((rows, getattr(group, "exchanges", 0) - before))
        return made

    def training_step(self, batch, batch_idx):
        """As in GRPO."""
        made = self.generate(batch, 2)
        rewards = (made % 2).double().mean(1)
        inputs = {"input_ids": made, "attention_mask": made != PAD}
        logits = self.lm(**inputs, labels=made.contiguous()).logits[:, :-1]
        scores = logits.log_softmax(-1).gather(-1, made[:, 1:, None]).mean((1, 2))
        return -(scores * (rewards - rewards.mean())).mean()

    def validation_step(self, batch, batch_idx):
        torch.manual_seed(1)
        self.generate(batch, 6)


def case(make, way, rows):
    loader = DataLoader(range(rows), rows, collate_fn=left_padded)
    return lambda: (Generating(make, way), loader, loader)


def cases(rows, ways=WAYS):
    return {(make, name): case(make, WAYS[name], rows) for make in (llama, t5) for name in ways}


def assert_stock_tokens(one, others, rows):
    """In validation, which has no dropout, they are also those of plain transformers."""
    for (make, way), run in one.items():
        tokens = [made for made, _ in run["seen"]]
        assert all([made for made, _ in runs[make, way]["seen"]] == tokens for runs in others)
        model = Generating(make, way).eval()
        model.load_state_dict(run["weights"])
        torch.manual_seed(1)
        assert model.lm.generate(**left_padded(range(rows)), **WAYS[way], max_new_tokens=6).tolist() == tokens[-1]


@pytest.mark.slow
def test_two_ranks_share_the_work_in_one_exchange_a_token():
    one, *ranks = assert_shared(cases(6))
    on_ranks(lambda: assert_stock_tokens(one, ranks, 6))
    assert any(END in row and row[-1] == PAD for run in one.values() for row in run["seen"][1][0])
    for (_, way), run in ranks[0].items():
        (short, few), (long, many) = run["seen"]
        assert len(long[0]) - len(short[0]) == 4
        assert many - few <= 4 * (4 if "beams" in way else 1), way
        assert few <= 2 * (4 if "beams" in way else 1) + 10, way  # With the prompt and the decoding.


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "devices", "rows"), [("ddp", 3, 2), ("dp", 2, 3)])
def test_uneven_and_empty_slices(kind, devices, rows):
    some = cases(rows, ["sampled beams, static cache"])
    (one,) = run_cases(some, "ddp", 1)
    others = run_cases(some, kind, devices)
    on_ranks(lambda: assert_stock_tokens(one, others, rows))
    for name, run in others[-1].items():
        assert run["plan"].view == run["plan"].evaluation_view == "global"
        assert_same(run, one[name])
