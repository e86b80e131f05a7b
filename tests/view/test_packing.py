"""Packed rows and packed sequences give the one-device run, and their layers do not gather."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from view.sharing import Model, assert_shared

WORDS, WIDTH = 20, 24


def texts(collate):
    return DataLoader([torch.randint(WORDS, (3 + number * 5 % 9,)) for number in range(18)], 8, collate_fn=collate)


def one_row(own):
    places = torch.cat([torch.arange(len(each)) for each in own])
    return {"input_ids": torch.cat(own)[None], "position_ids": places[None]}


class Block(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads, self.inputs, self.output = heads, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, **how):
        query, key, value = self.inputs(x).view(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=0.2, **how)
        return x + F.dropout(self.output(mixed.transpose(1, 2).flatten(2)), 0.1)


def own_transformer(heads, *, is_masked):
    def step(model, batch):
        ids = batch["input_ids"]
        documents = (batch["position_ids"][0] == 0).cumsum(0)
        how = {"attn_mask": (documents[:, None] == documents).tril()} if is_masked else {"is_causal": True}
        x = model.words(ids)
        for block in model.blocks:
            x = block(x, **how)
        return F.cross_entropy(model.head(x)[0, :-1], ids[0, 1:])

    def parts():
        blocks = nn.ModuleList([Block(heads), Block(heads)])
        return {"words": nn.Embedding(WORDS, WIDTH), "blocks": blocks, "head": nn.Linear(WIDTH, WORDS)}

    return lambda: (Model(step, parts), texts(one_row))


def torchs_encoder():
    def step(model, batch):
        documents = (batch["position_ids"][0] == 0).cumsum(0)
        x = model.encoder(model.words(batch["input_ids"]), mask=~(documents[:, None] == documents).tril())
        return F.cross_entropy(x[0], batch["input_ids"][0])

    def parts():
        layer = nn.TransformerEncoderLayer(WIDTH, 3, 48, batch_first=True)
        return {"words": nn.Embedding(WORDS, WIDTH), "encoder": nn.TransformerEncoder(layer, 1)}

    return Model(step, parts), texts(one_row)


def recurrent(kind, step, collate, **options):
    def parts():
        layer = kind(WIDTH, WIDTH, 2, dropout=0.3, **options)
        head = nn.Linear(WIDTH * (1 + layer.bidirectional), WORDS)
        return {"words": nn.Embedding(WORDS, WIDTH), "rnn": layer, "head": head}

    return lambda: (Model(step, parts), texts(collate))


def from_the_collator(model, ids):
    output, _ = model.rnn(PackedSequence(model.words(ids.data), *ids[1:]))
    return F.cross_entropy(model.head(output.data), ids.data)


def of_features(model, packed):
    _, last = model.rnn(packed)
    return (model.head(last[-1]) * torch.arange(last.shape[1])[:, None]).square().mean()


def packed_in_the_step(model, batch):
    ids, lengths = batch
    packed = pack_padded_sequence(model.words(ids), lengths, batch_first=True, enforce_sorted=False)
    output, _ = pad_packed_sequence(model.rnn(packed)[0], batch_first=True)
    return F.cross_entropy(model.head(F.dropout(output, 0.1)).transpose(1, 2), ids, ignore_index=-1)


pack = partial(pack_sequence, enforce_sorted=False)
CASES = {
    "blocks, three heads": own_transformer(3, is_masked=True),
    "causal": own_transformer(4, is_masked=False),
    "torch's encoder": torchs_encoder,
    "packed words": recurrent(nn.LSTM, from_the_collator, pack),
    "packed features": recurrent(nn.GRU, of_features, lambda own: pack([F.one_hot(x, WIDTH).double() for x in own])),
    "packed in the step": recurrent(
        nn.LSTM,
        packed_in_the_step,
        lambda own: (pad_sequence(own, batch_first=True), torch.tensor(list(map(len, own)))),
        bidirectional=True,
    ),
}


def test_each_is_the_one_device_run_with_dropout_and_is_shared():
    assert_shared(CASES, others=[("ddp", 3), ("dp", 2)], most_gathered=64)


@pytest.mark.slow
def test_llama_on_one_packed_row():
    transformers = pytest.importorskip("transformers")

    def llama(attention, heads, key_heads):
        sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": WORDS}
        config = transformers.LlamaConfig(
            num_attention_heads=heads, num_key_value_heads=key_heads, attention_dropout=0.2, use_cache=False, **sizes
        )
        config._attn_implementation = attention

        def step(model, batch):
            logits = model.llama(**batch).logits[:, :-1].contiguous()  # Its own loss is in float32.
            return F.cross_entropy(logits.view(-1, WORDS), batch["input_ids"][:, 1:].flatten())

        return lambda: (Model(step, lambda: {"llama": transformers.LlamaForCausalLM(config)}), texts(one_row))

    *_, runs = assert_shared({"SDPA": llama("sdpa", 3, 1), "eager": llama("eager", 6, 2)}, [("ddp", 3)])
    assert runs["SDPA"]["gathers"] == []
    assert {cause for _, cause in runs["eager"]["gathers"]} == {"matmul"}  # Own queries meet all keys and values.
