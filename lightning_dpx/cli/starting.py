"""Decide whether ``dpx train`` starts or resumes, and refuse a resume that would not run the config as it stands."""

import os
import re
from dataclasses import dataclass, replace

from omegaconf import DictConfig, OmegaConf

from lightning_dpx.checkpoint import entry
from lightning_dpx.checkpoint.entry import Checkpoint
from lightning_dpx.checkpoint.latest import try_header
from lightning_dpx.cli.recorded_config import RecordedConfig
from lightning_dpx.cli.run_folder import KEY, Record, RunFolder, config_of, find_checkpoint
from lightning_dpx.errors import ConfigurationError

# The keys that decide what a step computes. The others concern the machine, the length of the run, or its logs.
_DEFINES_THE_RUN = re.compile(
    r"seed"
    r"|(model|data)(?!.*(workers|pin_memory|prefetch_factor)$)(\..*)?"
    r"|strategy\.(batch_size_is|lr_scaling|base_batch_size|lr_warmup_steps|loss_weight.*|batch_norm|seed|stream_is)"
    r"|trainer\.(precision|accumulate_grad_batches|gradient_clip_.*|limit_train_batches|overfit_batches)"
)
_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")

Changes = dict[str, tuple[object, object]]


@dataclass(frozen=True)
class Start:
    """Where a job begins, and what that means for its folder."""

    checkpoint: str | None
    step: int
    continues_folder: bool  # The folder's own run goes on. Otherwise a new one takes its place.
    record: Record
    message: str


def choose_start(config: DictConfig, recorded: RecordedConfig, folder: RunFolder) -> Start:
    """Decide where the job begins. Every rank calls this, so it only reads."""
    if not folder.has_run and (folder.path / "config.yaml").exists():
        raise ConfigurationError(f"The run would overwrite {folder.path / 'config.yaml'}. Pass another hydra.run.dir.")
    if config.resume == "":  # As from a shell variable that is not set. It would name the working folder.
        raise ConfigurationError("resume is empty. Pass auto, false, a run's folder or a .ckpt file.")
    resume: str | bool = "auto" if config.resume is True else str(config.resume)
    if config.resume is None or config.resume is False:  # By identity, since a sweep's jobs have the folders 0 and 1.
        resume = False
    # A job that is started again with the same line has done work of its own by then, and goes on from that.
    is_restart = resume is not False or any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)
    is_same_job = is_restart and folder.record is not None and folder.record.resume == resume
    checkpoint = folder.latest() if resume == "auto" or is_same_job else None
    continues = checkpoint is not None
    if checkpoint is None and isinstance(resume, str) and resume != "auto":
        checkpoint = find_checkpoint(resume)
        continues = os.path.abspath(checkpoint) == folder.latest()
    if checkpoint is None:
        record = Record(resume, starts=[{"step": 0, "checkpoint": None, "changes": {}}])
        return Start(None, 0, False, record, f"starting a new run in {folder.path}")

    header = try_header(checkpoint)
    if header is None or "optimizer_states" not in header:
        raise ConfigurationError(f"resume={checkpoint} is damaged, or is no checkpoint with an optimizer's state.")
    step = header["global_step"]
    earlier = config_of(checkpoint, header)
    changes = _evident_changes(config, header) if earlier is None else recorded.changes_since(earlier)
    changes = {key: values for key, values in changes.items() if not key.startswith(("resume", "allow_changes"))}
    for name, reached in (("max_epochs", header["epoch"]), ("max_steps", step)):
        if (limit := config.trainer.get(name)) is not None and 0 <= limit < reached:
            raise ConfigurationError(
                f"trainer.{name}={limit}, and {checkpoint} is past that already, at {reached}. Raise it, or pass "
                "resume=false for a new run."
            )
    _check_changes(changes, [str(key) for key in config.allow_changes], checkpoint, header)

    message = f"resuming from step {step} of {checkpoint}, in {folder.path}"
    if earlier is None:
        message += ". It has no record of its config, and its optimizer's settings replace this config's"
    elif changes:
        message += f", with {_describe(changes)}"
    this = {"step": step, "checkpoint": checkpoint, "changes": {key: list(pair) for key, pair in changes.items()}}
    record = folder.record if continues and folder.record else Record("auto" if continues else resume)
    starts = [*header.get(KEY, {}).get("starts", []), this]
    return Start(checkpoint, step, continues, replace(record, starts=starts), message)


def _describe(changes: Changes) -> str:
    return ", ".join(f"{key}={new} (was {old})" for key, (old, new) in changes.items())


def _evident_changes(config: DictConfig, header: Checkpoint) -> Changes:
    """The changes that the seed and the rates of a checkpoint show, for one that has no config."""
    changes: Changes = {}
    seed = config.seed if config.strategy.seed is None else config.strategy.seed
    if seed is not None and (saved := header.get(entry.KEY, {}).get("seed")) not in (None, seed):
        changes["seed"] = (saved, seed)
    names = ("max_lr", "initial_lr", "lr")
    rates = [group[name] for group in _groups(header) for name in names if isinstance(group.get(name), float)]
    for key in ("model.lr", "model.learning_rate", "model.optimizer.lr"):
        if rates and (rate := OmegaConf.select(config, key)) not in (None, *rates):
            changes[key] = (rates[0], rate)
    return changes


def _groups(header: Checkpoint) -> list[dict[str, object]]:
    return [group for state in header["optimizer_states"] for group in state.get("param_groups", ())]


def _check_changes(changes: Changes, allowed: list[str], checkpoint: str, header: Checkpoint) -> None:
    saved = [*_groups(header), *header.get("lr_schedulers", ())]
    restored = {"learning_rate", *(name for state in saved if isinstance(state, dict) for name in state)}

    def is_overridden(key: str) -> bool:
        group, *names = key.split(".")
        if key in ("seed", "strategy.seed"):
            return True
        if group == "trainer":  # EarlyStopping loads its patience.
            return "patience" in names and None not in changes[key]
        return group == "model" and not restored.isdisjoint(names)

    start_anew = "pass resume=false or another hydra.run.dir for a new run"
    if overridden := {key: values for key, values in changes.items() if is_overridden(key)}:
        raise ConfigurationError(
            f"This job would resume from {checkpoint}, which overrides {_describe(overridden)}. Repeat the earlier "
            f"values to resume, or {start_anew}."
        )
    prefixes = tuple(f"{key}." for key in allowed)
    keys = [key for key in changes if _DEFINES_THE_RUN.fullmatch(key) and not f"{key}.".startswith(prefixes)]
    if keys:
        raise ConfigurationError(
            f"This job would resume from {checkpoint}, which was trained without "
            f"{_describe({key: changes[key] for key in keys})}. Repeat the earlier values to resume, or {start_anew}. "
            f"To change them from that step on, pass '++allow_changes=[{','.join(keys)}]'."
        )
