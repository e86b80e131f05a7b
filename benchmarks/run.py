"""Race dpx against its peers: python benchmarks/run.py [--accelerator cuda] [--ranks 1] [--chart docs/speed.png]

Contenders take turns within each round, and each result is divided by stock Lightning DDP's of the same round.
With --ranks 1, the peer is stock Lightning on one device. It runs from a checkout that is not installed.
With --baseline, each dpx contender also runs from another source tree, in the same rounds.
"""

import argparse
import importlib
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

import scale
import studies
import torch
from contenders import CONTENDERS, from_checkout
from processes import in_turns, measure, prepare_to_fork, spread
from workloads import WORKLOADS, Workload

from lightning_dpx import find_num_workers

Results = dict[str, list[tuple[float, float]]]  # Steps a second and peak megabytes of each round, by contender.
BASELINE = ", baseline"  # Ends the name of a contender from the other source tree.
STUDIES: dict[str, Callable[[argparse.Namespace], None]] = {
    "prediction": lambda given: studies.prediction(given.accelerator, given.ranks, given.rounds),
    "scale": lambda given: scale.study(min(given.rounds, 5)),
    "tuner": lambda given: studies.tuner(given.ranks, min(given.rounds, 3)),
    "seeding": lambda given: studies.seeding(given.rounds),
    "added-workers": lambda given: studies.added_workers(given.rounds),
    "dataset-size": lambda given: studies.dataset_size(given.accelerator, given.ranks, given.rounds),
    "watchdog": lambda given: studies.watchdog(given.ranks),
    "micro-batches": lambda given: studies.micro_batches(given.ranks),
    "sharding": lambda given: studies.sharding(given.ranks),
}


def with_tuned_workers(workload: Workload, ranks: int) -> Workload:
    if not workload.usual_workers:
        return workload
    workers = find_num_workers(workload.dataset(workload.samples), batch_size=workload.batch, devices=ranks)
    print(f"\nThe tuner chose {workers} workers a rank, which dpx, the tuned peer and the limit get.")
    return replace(workload, tuned_workers=workers)


def race(name: str, chosen: list[str], arguments: argparse.Namespace) -> Results:
    has_batch_norm = name == "jpeg" and arguments.ranks > 1
    runners = {each: CONTENDERS[each] for each in chosen if has_batch_norm or "BatchNorm" not in each}
    for each in [each for each in runners if arguments.baseline and each.startswith("dpx")]:
        runners[each + BASELINE] = partial(from_checkout, arguments.baseline, runners[each])
    workload = with_tuned_workers(WORKLOADS[name], arguments.ranks)

    def run(contender: str, _: int) -> tuple[float, float]:
        timed = partial(studies.timed, runners[contender], workload, arguments.accelerator, arguments.ranks)
        rates, peaks = zip(*measure(timed, 1 if contender.startswith("dpx_dp") else arguments.ranks))
        return min(rates), max(peaks)

    return in_turns(list(runners), arguments.rounds, run)


def ratios(results: Results, contender: str, peer: str = "stock") -> list[float]:
    return [own[0] / other[0] for own, other in zip(results[contender], results[peer])]


def print_table(name: str, results: Results) -> None:
    print(f"\n| {name} | steps a second | times stock (range) | peak memory a process |\n|---|---|---|---|")
    for contender, rounds in results.items():
        rate, peak = map(statistics.median, zip(*rounds))
        print(f"| {contender} | {rate:.1f} | {spread(ratios(results, contender))} | {peak:.0f} MB |", flush=True)
    for contender in results:
        if (old := contender + BASELINE) in results:
            print(f"{name}: {contender} runs at {spread(ratios(results, contender, old))} of its baseline", flush=True)


def draw(everything: dict[str, Results], path: str, title: str) -> None:
    import matplotlib.pyplot as plt

    raced = {name for results in everything.values() for name in results}
    names = [name for name in CONTENDERS if name in raced - {"stock", "limit"}]
    columns = min(len(everything), 4)
    rows = math.ceil(len(everything) / columns)
    figure, axes = plt.subplots(rows, columns, figsize=(2.2 * columns + 2, 2.8 * rows), sharey=True, squeeze=False)
    for axis in axes.flat[len(everything) :]:
        axis.set_visible(False)
    for axis, (workload, results) in zip(axes.flat, everything.items()):
        for row, name in enumerate(names):
            if name in results:
                own = ratios(results, name)
                middle, colour = statistics.median(own), "#2563eb" if name.startswith("dpx") else "#9ca3af"
                axis.barh(row, middle, xerr=[[middle - min(own)], [max(own) - middle]], color=colour, ecolor="#111827")
                axis.annotate(f"{middle:.2f}", (0, row), (3, 0), textcoords="offset points", va="center", color="white")
        axis.axvline(1, color="#111827", linestyle=":")
        axis.set(title=workload, yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
        axis.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(title, fontsize=10)
    figure.tight_layout()
    figure.savefig(path, dpi=110)


def _device_name(accelerator: str) -> str:
    """Call it in a process of its own, since CUDA does not survive a fork."""
    return torch.cuda.get_device_name() if accelerator == "cuda" else "CPU"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--studies", nargs="*", choices=STUDIES, help="by default all, on CPU ranks without --baseline")
    parser.add_argument("--chart", help="a PNG file to draw the ratios in")
    parser.add_argument("--baseline", type=os.path.abspath, help="the root of another checkout, to compare dpx with")
    arguments = parser.parse_args()
    if arguments.baseline and not os.path.isdir(os.path.join(arguments.baseline, "lightning_dpx")):
        parser.error(f"--baseline {arguments.baseline} has no folder lightning_dpx. Give the root of a checkout.")
    if arguments.studies is None:
        has_studies = arguments.accelerator == "cpu" and arguments.ranks > 1 and not arguments.baseline
        arguments.studies = list(STUDIES) if has_studies else []
    print(
        f"torch {torch.__version__}, {arguments.ranks} x {measure(partial(_device_name, arguments.accelerator), 1)[0]}"
    )
    if "Accelerate" in arguments.contenders:
        importlib.import_module("accelerate")
    prepare_to_fork()
    everything = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache  # The tuner starts without knowing this machine.
        for name in arguments.workloads:
            everything[name] = race(name, list(dict.fromkeys(["stock", *arguments.contenders])), arguments)
            print_table(name, everything[name])
        for name in arguments.studies:
            STUDIES[name](arguments)
    if arguments.chart and everything:
        where = f"{arguments.ranks} {arguments.accelerator.upper()} ranks"
        draw(
            everything,
            arguments.chart,
            f"Speed as a multiple of stock Lightning DDP: median and range of {arguments.rounds} rounds, {where}",
        )


if __name__ == "__main__":
    main()
