"""Race dealt accumulation windows: python benchmarks/windows.py [--rounds 5] [--accelerator cuda]

A Llama of transformers is tuned with peft's LoRA, at one row a batch and 8 rows an optimizer step. Contenders take
turns within each round, on one thread a rank, and each ratio is taken within a round. All see the same rows.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

import lightning.pytorch as pl
import torch
from contenders import QUIET
from language import Language
from peft import LoraConfig, get_peft_model
from processes import in_turns, measure, prepare_to_fork, spread
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_dpx import DPXDDPStrategy

WINDOW = 8
WARM_UP = 2
VOCABULARY = 4096
LENGTHS: dict[str, Callable[[], int]] = {
    "equal rows": lambda: 256,
    "uneven rows": lambda: int(2 ** (5 + 4.5 * torch.rand(()))),  # From 32 to 724 tokens, and 222 on average.
}
# The strategy, the ranks, and the window that gives 8 rows an optimizer step.
CONTENDERS: dict[str, tuple[Callable[[], Any], int, int]] = {
    "dpx_ddp": (DPXDDPStrategy, 2, WINDOW),
    "stock DDP": (lambda: "ddp", 2, WINDOW // 2),
    "deal_batches=False": (partial(DPXDDPStrategy, deal_batches=False), 2, WINDOW),
    "one device": (DPXDDPStrategy, 1, WINDOW),
    "stock, one device": (lambda: "auto", 1, WINDOW),
}


def llama_with_lora() -> nn.Module:
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 4, "num_attention_heads": 8}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))
    return get_peft_model(llama, LoraConfig(r=8, lora_dropout=0.05, target_modules=["q_proj", "v_proj"]))


def seconds_of_a_step(workload: str, contender: str, accelerator: str, steps: int, seed: int) -> float:
    strategy, ranks, window = CONTENDERS[contender]
    torch.manual_seed(seed)
    rows = [torch.randint(VOCABULARY, (LENGTHS[workload](),)) for _ in range((WARM_UP + steps) * WINDOW)]
    sampler = DistributedSampler(rows, ranks, int(os.environ["RANK"]), shuffle=False)  # type: ignore[arg-type]
    loader = DataLoader(rows, 1, sampler=sampler if contender == "stock DDP" else None)  # type: ignore[arg-type]
    module = Language(llama_with_lora())
    settings = {"accelerator": accelerator, "devices": ranks, "accumulate_grad_batches": window, **QUIET}
    trainer = pl.Trainer(strategy=strategy(), max_epochs=1, **settings)
    trainer.fit(module, loader)
    assert contender != "dpx_ddp" or trainer.strategy.plan.loaders[0].verdict == "dealt", trainer.strategy.plan
    return module.seconds_a_step(steps)


def race(workload: str, given: argparse.Namespace) -> None:
    contenders = given.contenders

    def run(contender: str, number: int) -> float:
        one = partial(seconds_of_a_step, workload, contender, given.accelerator, given.steps, number)
        return max(measure(one, CONTENDERS[contender][1]))

    seconds = in_turns(contenders, given.rounds, run)
    print(f"\n| {workload} | ms an optimizer step | speed of {contenders[0]}, times this (range) |\n|---|---|---|")
    for each, own in seconds.items():
        ratios = [theirs / first for theirs, first in zip(own, seconds[contenders[0]])]
        print(f"| {each} | {statistics.median(own) * 1e3:.0f} | {spread(ratios)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="timed optimizer steps of each run")
    parser.add_argument("--workloads", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    given = parser.parse_args()
    prepare_to_fork()
    for workload in given.workloads:
        race(workload, given)


if __name__ == "__main__":
    main()
