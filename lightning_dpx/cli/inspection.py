"""``dpx plan``, ``dpx verify`` and ``dpx tune``: commands that look at a job without training it."""

import contextlib
import json
import logging
import sys
import textwrap
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from lightning_dpx.cli.job import Job
from lightning_dpx.cli.settings import count_devices, prepare
from lightning_dpx.data.tuning import Trial
from lightning_dpx.diagnostics import workers
from lightning_dpx.diagnostics.dry_run import BARE_TRAINER, plan_run
from lightning_dpx.diagnostics.progress import Progress
from lightning_dpx.diagnostics.report import check_plot_request
from lightning_dpx.diagnostics.verification import verify as verify_model
from lightning_dpx.errors import ConfigurationError, say
from lightning_dpx.plan import Plan, describe_bytes, describe_slices
from lightning_dpx.strategies.planning import Topology

_USUAL_VERIFIED_DEVICES = 4
_MAX_VERIFIED_DEVICES = 64
_BAR = 30


def _checked_job(config: DictConfig) -> Job:
    """Build the job, and refuse the settings that ``dpx train`` would."""
    prepare(config)
    job = Job(config)
    job.trainer(**{**job.settings, **BARE_TRAINER, "callbacks": None, "logger": False})
    return job


def _dry_run(config: DictConfig) -> tuple[Plan, Any]:
    logging.disable(logging.INFO)
    # Standard output is kept for the answer. Lightning's advice would be about this machine, not the planned one.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        job = _checked_job(config)
        hardware = config.hardware
        topology = Topology(strategy=config.strategy.name, accelerator=hardware.accelerator, nodes=hardware.num_nodes)
        return plan_run(job.model, job.data, job.strategy.options, topology, count_devices(hardware), job.settings)


def plan(config: DictConfig, *, as_json: bool) -> None:
    made, _ = _dry_run(config)
    if as_json:
        print(json.dumps(made.to_dict(), indent=2))
        return
    first = made.loaders[0] if made.loaders else None
    if first is None or first.num_workers == "auto":
        pool = f"measured at start, in each of {made.processes} processes"
    else:
        pool = f"{first.num_workers} a process, {first.num_workers * made.processes} in all"
    micro = first and first.micro_batches and f"{first.micro_batches} of up to {made.micro_batch_size}"
    verdicts = {each.name: f"{each.verdict} ({each.reason})" if each.reason else each.verdict for each in made.loaders}
    optimizer_is = "a device" if made.processes == made.devices else "on the first device"
    rows = [
        ("strategy", made.strategy),
        ("view", made.describe_view()),
        ("devices", f"{made.devices} x {made.accelerator} on {made.nodes} node{'s' * (made.nodes > 1)}"),
        *((f"{name} loader", verdict) for name, verdict in verdicts.items()),
        ("global batch", made.global_batch or "of the loader's own sizes"),
        ("slices", describe_slices(made.slices) or "vary"),
        ("micro-batches", micro or made.micro_batch_size or "none"),
        ("steps an epoch", made.steps_per_epoch or "unknown"),
        ("effective rate", made.describe_rate()),
        ("workers", pool),
        ("BatchNorm exchanges", f"{made.batch_norm_exchanges} a step"),
        ("gradients", f"{describe_bytes(made.gradient_bytes)} a step"),
        ("model memory", f"{describe_bytes(made.model_bytes)} a device"),
        ("optimizer memory", f"{describe_bytes(made.optimizer_bytes)} {optimizer_is}"),
        ("memory unsharded", f"{describe_bytes(made.memory_bytes)} a device, without activations"),
        ("memory with dpx_fsdp", f"{describe_bytes(made.sharded_memory_bytes)} a device, without activations"),
        *(("warning", warning) for warning in made.warnings),
    ]
    for name, value in rows:
        print(textwrap.fill(str(value), 100, initial_indent=f"{name:<21}", subsequent_indent=" " * 21))


def verify(config: DictConfig, *, steps: int, devices: int | None, plot: Path | None, plot_steps: int) -> None:
    if plot is not None:
        check_plot_request(plot, plot_steps)
    if devices is not None and devices > _MAX_VERIFIED_DEVICES:
        raise ConfigurationError(f"--devices {devices} is past the limit of {_MAX_VERIFIED_DEVICES}. 2 or 3 will do.")
    job = _checked_job(config)
    if devices is None:
        devices = min(max(2, count_devices(config.hardware) * config.hardware.num_nodes), _USUAL_VERIFIED_DEVICES)
    options = {**vars(job.strategy.options), "strategy": config.strategy.name, "trainer": job.settings}
    options["seed"] = config.seed if options["seed"] is None else options["seed"]
    result = verify_model(job.model, job.data, devices=devices, steps=steps, **options)
    print(result, flush=True)
    overrides = []
    for name, value in (result.fix_options or {}).items():
        text = value if isinstance(value, str) else json.dumps(value)
        overrides.append(f"strategy={text.removeprefix('dpx_')}" if name == "strategy" else f"strategy.{name}={text}")
    if overrides:
        print("As overrides:", *overrides, flush=True)
    if plot is not None:
        result.plot(plot, steps=plot_steps)
        print(f"Saved the picture to {plot}")
    if not result:
        sys.exit(1)


def _show_trial(progress: Progress, trial: Trial) -> None:
    progress.say(f"{trial.workers} workers load {trial.batches_per_second:.1f} batches/s")


def tune(config: DictConfig, *, time_limit: float) -> None:
    if not time_limit > 0:
        raise ConfigurationError(f"--time-limit {time_limit:g} is not valid. Pass a number of seconds above 0.")
    on_trial = partial(_show_trial, Progress("tune"))
    made, loader = _dry_run(config)
    processes = made.processes // made.nodes
    own_size = getattr(loader, "batch_size", None)
    times = max(1, round(made.global_batch / own_size)) if made.global_batch and own_size else 1
    say(f"tune: timing worker counts, for up to {time_limit:g} s", sys.stderr)
    found = workers.search(
        loader, processes, made.processes, times=times, on_trial=on_trial, time_limit=time_limit, use_cache=False
    )
    best = max((trial.batches_per_second for trial in found.trials), default=0)
    print("workers  batches/s")
    for trial in found.trials:
        bar = "#" * round(_BAR * trial.batches_per_second / (best or 1))
        mark = "  <- chosen" if trial.workers == found.workers else ""
        print(f"{trial.workers:>7}  {trial.batches_per_second:>9.1f}  {bar}{mark}")
    print(f"Stopped because {found.reason}.")
    print(f"{found.workers} workers a process, {found.workers * processes} on a node. The override:")
    print(f"hardware.num_workers={found.workers}")
