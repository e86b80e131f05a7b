"""Peak memory and speed of dpx_fsdp, beside dpx_ddp and Lightning's ModelParallelStrategy with fully_shard.

A Llama trains with AdamW. Each run has fresh processes, the contenders take turns, and each ratio is taken within a
round. On the CPU, memory is a rank's peak resident size above that before the model is built, to the end of the fit.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

import lightning.pytorch as pl
import psutil
import torch
from contenders import QUIET
from language import Language
from lightning.pytorch.strategies import ModelParallelStrategy
from processes import in_turns, measure, peak_megabytes, prepare_to_fork, spread
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_dpx import DPXDDPStrategy, DPXFSDPStrategy

WARM_UP = 2
PEER = "ModelParallelStrategy"
CONTENDERS: dict[str, Callable[[], Any]] = {
    "dpx_fsdp": DPXFSDPStrategy,
    PEER: lambda: ModelParallelStrategy(data_parallel_size=int(os.environ["WORLD_SIZE"]), tensor_parallel_size=1),
    "dpx_ddp": DPXDDPStrategy,
}
SIZES = {  # 32 million parameters, and 1.1 billion.
    "cpu": {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 9, "vocab_size": 4096},
    "cuda": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 19, "vocab_size": 32000},
}


class ShardedByHand(Language):
    def configure_model(self) -> None:
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def cost(contender: str, ranks: int, given: argparse.Namespace) -> tuple[float, float]:
    """The seconds of a step, and the peak in megabytes."""
    interpreter = psutil.Process().memory_info().rss / 2**20
    torch.manual_seed(0)
    config = LlamaConfig(num_attention_heads=8, use_cache=False, **SIZES[given.accelerator])
    module = (ShardedByHand if contender == PEER else Language)(LlamaForCausalLM(config))
    rows = torch.randint(config.vocab_size, ((WARM_UP + given.steps) * ranks, given.tokens))
    precision = "bf16-mixed" if given.accelerator == "cuda" else "32-true"
    settings = {"accelerator": given.accelerator, "devices": ranks, "precision": precision, "max_epochs": 1, **QUIET}
    pl.Trainer(strategy=CONTENDERS[contender](), **settings).fit(
        module, DataLoader(rows, 1 if contender == PEER else ranks)
    )
    peak = torch.cuda.max_memory_allocated() / 2**20 if given.accelerator == "cuda" else peak_megabytes() - interpreter
    return module.seconds_a_step(given.steps), peak


def race(ranks: int, given: argparse.Namespace) -> None:
    def run(contender: str, _: int) -> tuple[float, ...]:
        return tuple(map(max, zip(*measure(partial(cost, contender, ranks, given), ranks))))

    costs = in_turns(given.contenders, given.rounds, run)
    first = given.contenders[0]
    print(f"\n| {ranks} ranks | ms a step | speed of {first}, times this | peak | peak of {first}, times this |")
    print("|---|---|---|---|---|")
    for name, own in costs.items():
        seconds, peak = map(statistics.median, zip(*own))
        speeds = spread([theirs[0] / ours[0] for theirs, ours in zip(own, costs[first])])
        peaks = spread([ours[1] / theirs[1] for theirs, ours in zip(own, costs[first])])
        print(f"| {name} | {seconds * 1e3:.0f} | {speeds} | {peak:.0f} MB | {peaks} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", choices=SIZES, default="cpu")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--tokens", type=int, default=64, help="of each rank's one row")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=6, help="timed steps of each run")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    given = parser.parse_args()
    prepare_to_fork()
    for ranks in given.ranks:
        race(ranks, given)


if __name__ == "__main__":
    main()
