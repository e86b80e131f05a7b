"""Models with their dropout and noise left on: three ranks give the run of one."""

import pytest
import torch
import torch.nn.functional as F
from slices.test_losses import GAN
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from toys import PlainSGD, loader

from view.runs import assert_all_match, run_all


class Any(PlainSGD):
    def __init__(self, step, *parts):
        super().__init__()
        self.step, self.parts = step, nn.ModuleList(parts).double()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.step(self, batch, *self.parts))
        return loss


def vae(self, batch, encoder, decoder):
    mean, log_scale = encoder(batch[0]).chunk(2, dim=1)
    posterior = torch.distributions.Normal(mean, log_scale.exp())
    divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1))
    return F.mse_loss(decoder(posterior.rsample()), batch[0], reduction="sum") / 20 + divergence.mean()


def diffusion(self, batch, times, net):
    steps = torch.randint(10, (len(batch[0]),), device=self.device)
    noise, kept = torch.randn_like(batch[0]), (1 - steps / 10)[:, None]
    return F.mse_loss(net(kept.sqrt() * batch[0] + (1 - kept).sqrt() * noise + times(steps)), noise)


def simclr(self, batch, net):
    z = F.normalize(net(torch.cat([batch[0] + 0.1 * torch.randn_like(batch[0]) for _ in range(2)])), dim=1)
    first, second = z.chunk(2)
    return F.cross_entropy(first @ second.T, torch.arange(len(first), device=self.device))


def segmentation(self, batch, down, up):
    images = (batch[0][:, :, None] * batch[0][:, None]).unsqueeze(1)
    logits = up(torch.cat([F.interpolate(down(images), scale_factor=2.0), images], 1)).squeeze(1)
    wanted = (images[:, 0] > 0).double()
    overlap = 2 * (logits.sigmoid() * wanted).sum() / (logits.sigmoid().sum() + wanted.sum())
    return F.binary_cross_entropy_with_logits(logits, wanted) - overlap


def sequence(self, batch, layer):
    tokens = batch[0][:, None] * torch.arange(1, 4, device=self.device)[:, None]
    outputs = checkpoint(layer, tokens, use_reentrant=False)
    outputs = outputs[0] if isinstance(outputs, tuple) else outputs
    path = outputs.new_empty(len(outputs), 1, 1).bernoulli_(0.8)
    return F.cross_entropy((outputs * path + tokens)[:, -1], batch[1])


def padded(self, batch, layer):
    tokens = batch[0] * torch.arange(1, 4, device=self.device)[:, None, None]
    padding = torch.arange(3, device=self.device) > batch[1][:, None]
    return F.cross_entropy(checkpoint(layer, tokens, None, padding, use_reentrant=False)[0], batch[1])


def rotary(self, batch, projection):
    """As Llama's reference code turns queries and keys."""
    turns = torch.polar(torch.ones(3, 2), torch.arange(6.0).view(3, 2)).to(self.device, torch.complex128)
    pairs = projection(batch[0]).view(len(batch[0]), 3, 2, 2)
    turned = torch.view_as_real(torch.view_as_complex(pairs) * turns)
    return F.cross_entropy(F.dropout(turned).sum((2, 3)), batch[1]) + turned.mean()


class NoisyGAN(GAN):
    def forward(self, x):
        return self.body(torch.randn(len(x), 4, device=self.device) + x)


def of(step, parts):
    return lambda: (Any(step, *parts()), loader(16, 7))


OWN = {
    "VAE": of(vae, lambda: [nn.Linear(4, 4), nn.Sequential(nn.AlphaDropout(0.1), nn.Linear(2, 4))]),
    "diffusion": of(diffusion, lambda: [nn.Embedding(10, 4), nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Dropout())]),
    "SimCLR": of(simclr, lambda: [nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, 3))]),
    "segmentation": of(
        segmentation,
        lambda: [
            nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Dropout2d(0.2), nn.MaxPool2d(2)),
            nn.Conv2d(5, 1, 1),
        ],
    ),
    "rotary": of(rotary, lambda: [nn.Linear(4, 12)]),
    "transformer": of(sequence, lambda: [nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)]),
    "transformer without dropout": of(padded, lambda: [nn.TransformerEncoderLayer(4, 2, 8, 0.0)]),
    "LSTM": of(sequence, lambda: [nn.LSTM(4, 2, 2, batch_first=True, dropout=0.3, bidirectional=True)]),
    "GRU": of(sequence, lambda: [nn.GRU(4, 4, 2, batch_first=True, dropout=0.3)]),
    "GAN": lambda: (NoisyGAN(True), loader(16, 7)),
}


def test_models_that_draw():
    assert_all_match([*run_all("ddp", 3, OWN), *run_all("dp", 3, OWN)], run_all("ddp", 1, OWN))


TEXT = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
DECODER = TEXT | {"num_key_value_heads": 1, "attention_dropout": 0.1, "pad_token_id": 0}
SEQUENCES = {"vocab_size": 30, "d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 1}
SEQUENCES |= {
    f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in [("attention_heads", 2), ("ffn_dim", 8)]
}
IMAGES = {"image_size": 8, "patch_size": 4, "num_channels": 1, "hidden_dropout_prob": 0.1}
# The class, its input, and its settings.
ARCHITECTURES = [
    ("BertForMaskedLM", "tokens", TEXT),
    ("RobertaForSequenceClassification", "class", TEXT),
    (
        "DistilBertForSequenceClassification",
        "class",
        {"vocab_size": 30, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8},
    ),
    ("ElectraForTokenClassification", "tokens", TEXT | {"embedding_size": 8, "num_labels": 30}),
    ("DebertaV2ForMaskedLM", "tokens", TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    ("GPT2LMHeadModel", "tokens", {"vocab_size": 30, "n_embd": 8, "n_layer": 1, "n_head": 2}),
    ("LlamaForCausalLM", "tokens", DECODER),
    ("BloomForCausalLM", "tokens", {"vocab_size": 30, "hidden_size": 8, "n_layer": 1, "n_head": 2}),
    ("Qwen2ForSequenceClassification", "class", DECODER),
    ("OPTForCausalLM", "tokens", TEXT | {"ffn_dim": 8, "word_embed_proj_dim": 8}),
    (
        "MixtralForCausalLM",
        "tokens",
        DECODER
        | {
            "num_local_experts": 3,
            "output_router_logits": True,
            "router_jitter_noise": 0.1,
            "experts_implementation": "eager",
        },
    ),
    (
        "T5ForConditionalGeneration",
        "tokens",
        {
            "vocab_size": 30,
            "d_model": 8,
            "d_kv": 4,
            "d_ff": 8,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
    ),
    ("BartForConditionalGeneration", "tokens", SEQUENCES),
    ("ViTForImageClassification", "images", TEXT | IMAGES),
    (
        "SwinForImageClassification",
        "images",
        IMAGES | {"patch_size": 2, "embed_dim": 4, "depths": [2], "num_heads": [2], "window_size": 2},
    ),
    (
        "ConvNextForImageClassification",
        "images",
        IMAGES | {"num_stages": 1, "hidden_sizes": [4], "depths": [2], "drop_path_rate": 0.3},
    ),
    (
        "ResNetForImageClassification",
        "images",
        {"num_channels": 1, "embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"},
    ),
    (
        "WhisperForAudioClassification",
        "spectra",
        SEQUENCES | {"num_mel_bins": 8, "max_source_positions": 4, "dropout": 0.1, "pad_token_id": 0},
    ),
    (
        "Wav2Vec2ForSequenceClassification",
        "waves",
        TEXT
        | {
            "conv_dim": [4],
            "conv_stride": [2],
            "conv_kernel": [3],
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
            "mask_time_length": 2,
        },
    ),
]


def inputs_for(kind, values, tokens):
    mask = (torch.arange(6, device=tokens.device) < 3 + tokens[:, :1] % 4).long()
    text = {"input_ids": tokens * mask, "attention_mask": mask}
    return {"labels": tokens[:, 0] % 2} | {
        "tokens": text | {"labels": tokens.masked_fill(mask == 0, -100)},
        "class": text,
        "images": {"pixel_values": values[:, None]},
        "spectra": {"input_features": values},
        "waves": {"input_values": values.flatten(1)},
    }[kind]


def from_transformers(name, kind, settings):
    import transformers

    architecture = getattr(transformers, name)

    def make():
        data = TensorDataset(torch.randn(9, 8, 8), torch.randint(3, 30, (9, 6)))
        step = lambda self, batch, model: model(**inputs_for(kind, *batch)).loss  # noqa: E731
        return Any(step, architecture(architecture.config_class(**settings))), DataLoader(data, 7)

    return make


@pytest.mark.slow
def test_architectures_from_transformers():
    pytest.importorskip("transformers")
    cases = {each[0]: from_transformers(*each) for each in ARCHITECTURES}
    runs = [*run_all("ddp", 3, cases, max_epochs=1), *run_all("dp", 3, cases, max_epochs=1)]
    assert_all_match(runs, run_all("ddp", 1, cases, max_epochs=1))
