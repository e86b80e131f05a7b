"""The ``dpx`` command."""

import argparse
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import HydraException, InstantiationException
from omegaconf.errors import OmegaConfBaseException

from lightning_dpx.checkpoint.weights import export_weights
from lightning_dpx.cli import schema
from lightning_dpx.cli.composing import run_with_hydra
from lightning_dpx.cli.inspection import plan, tune, verify
from lightning_dpx.cli.settings import BAD_INPUT
from lightning_dpx.cli.train import train
from lightning_dpx.diagnostics.report import PLOT_STEPS
from lightning_dpx.errors import CheckpointError, ConfigurationError, DPXError, RankFailedError
from lightning_dpx.import_hooks import when_imported
from lightning_dpx.options import nearest

_STATUSES = "exit status: 0 done, 1 the run failed or the runs differ, 2 bad input, 143 saved and stopped by SIGTERM"
_GROUPS = """common overrides:
  hardware=auto|cpu|gpu|gpu_x4|gpu_x8|slurm|torchrun   hardware.devices=N   hardware.num_nodes=N
  strategy=ddp|ddp_spawn|dp                            strategy.OPTION=VALUE
  model=NAME   data=NAME   seed=N   trainer.max_epochs=N   resume=FOLDER"""
_KEYS = [
    *(each.name for each in (*fields(schema.Hardware), *fields(schema.DDPStrategy))),
    *("seed", "resume", "allow_changes", "hardware", "strategy", "trainer", "model", "data", "max_epochs", "max_steps"),
]
# The modules whose ValueErrors are about an argument of the Trainer or of an optimizer.
_CHECKS_SETTINGS = re.compile(r"(lightning\.pytorch|pytorch_lightning)\.(trainer|loops|core\.hooks)|torch\.optim\.")
_NO_OUTPUT_FOLDER = ["hydra.run.dir=.", "hydra/job_logging=none"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dpx", description="The same Lightning run on any number of devices.", epilog=_STATUSES
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(task: Callable[..., None], summary: str, example: str) -> argparse.ArgumentParser:
        name, composes = task.__name__, task is not export
        epilog = "\n\n".join([f"example:\n  dpx {name} {example}", *[_GROUPS] * composes, _STATUSES])
        own = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        own.set_defaults(task=task)
        if composes:
            own.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
            own.add_argument("--config-dir", "-cd", type=Path, help="a folder of configs, which win over built-in ones")
            own.add_argument("--config-name", "-cn", help="a primary config in that folder")
            own.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="show the composed config, and stop")
            own.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
        return own

    own = command(train, "train and test, and leave model.pt in the output folder", "hardware=cpu hardware.devices=2")
    own.add_argument("--multirun", "-m", action="store_true", help="sweep over comma-separated values")
    own = command(plan, "show what a run would do, without its hardware", "hardware=gpu_x8 hardware.num_nodes=4")
    own.add_argument("--json", dest="as_json", action="store_true", help="print JSON in place of the table")
    own = command(verify, "compare a short run on one device and on several", "--devices 3 --plot verify.png")
    own.add_argument("--steps", type=int, default=3, help="steps to compare before the epoch's last (default: 3)")
    own.add_argument("--devices", type=int, help="CPU devices to try (default: the profile's, between 2 and 4)")
    own.add_argument("--plot", type=Path, metavar="FILE", help="draw how far stock DDP and dpx are from one device")
    own.add_argument("--plot-steps", type=int, default=PLOT_STEPS, help=f"steps to draw (default: {PLOT_STEPS})")
    own = command(tune, "measure how many loader workers to use", "hardware=cpu hardware.devices=2")
    own.add_argument("--time-limit", type=float, default=20, metavar="SECONDS", help="for the search (default: 20)")
    own = command(export, "write a checkpoint's weights as a plain state_dict", "last.ckpt model.pt")
    own.add_argument("checkpoint", metavar="CHECKPOINT", help="a .ckpt file, by path or URL")
    own.add_argument("out", metavar="OUT", help="a .pt or .safetensors file, by path or URL")
    return parser


def export(checkpoint: str, out: str) -> None:
    if out.endswith(".ckpt"):  # As when the shell has expanded *.ckpt to two files.
        raise ConfigurationError(f"OUT is {out}, the name of a checkpoint. Pass a .pt or .safetensors file.")
    if os.path.exists(out) and not out.endswith((".pt", ".pth", ".bin", ".safetensors")):
        raise ConfigurationError(f"OUT is {out}, which exists and is no weights file. Pass a .pt or .safetensors file.")
    try:
        export_weights(checkpoint, out)
    except CheckpointError as error:
        raise ConfigurationError(str(error)) from error
    print(f"Saved the weights to {out}")


def _run(options: dict[str, Any]) -> None:
    """Run a command. The options that are not for Hydra are the arguments of its function."""
    if (task := options.pop("task")) is export:
        export(**options)
        return
    flags = [f"--{name}" for name in ("multirun", "resolve") if options.pop(name, False)]
    for name in ("config-name", "cfg"):
        if value := options.pop(name.replace("-", "_")):
            flags += [f"--{name}", value]
    overrides = options.pop("overrides") + ([] if task is train else _NO_OUTPUT_FOLDER)
    folder = options.pop("config_dir")
    run_with_hydra(partial(task, **options), flags, overrides, folder)


def _short(error: BaseException) -> str:
    """The message of an error, without the wrapping and the lines about their state that Hydra and OmegaConf add."""
    cause = error.__cause__
    if isinstance(error, InstantiationException) and isinstance(cause, DPXError):
        return str(cause)
    text = str(error).partition("Config search path:")[0]
    if isinstance(cause, OmegaConfBaseException) and "To append" not in text:
        text += f"\n{cause}"
    text = text.replace("ConfigurationError raised while resolving interpolation: ", "")
    unknown = re.search(r"Key '(\w+)' (is )?not in", f"{text} {cause}")
    if unknown and unknown[1] not in _KEYS:
        text += f"\n{nearest(unknown[1], _KEYS).strip()}"
    lines = (line for line in text.splitlines() if line.strip())
    return "\n".join(
        line for line in lines if not line.lstrip().startswith(("object_type=", "reference_type=", "See https"))
    )


def _is_bad_input(error: Exception) -> bool:
    if isinstance(error, ConfigurationError | HydraException | OmegaConfBaseException | yaml.YAMLError):
        return True
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    is_about_a_value = isinstance(error, ValueError) or type(error).__name__ == "MisconfigurationException"
    return is_about_a_value and _CHECKS_SETTINGS.match(module) is not None


def _quieten_lightning() -> None:
    """Turn off Lightning's start-up lines. The plan says what they would."""
    for logger in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(logger).setLevel(logging.WARNING)


def main() -> None:
    parser = _parser()
    arguments, rest = parser.parse_known_args()
    if rest and (arguments.task is export or any(each.startswith("-") for each in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # Overrides on both sides of a flag.
        arguments.overrides += rest
    for package in ("lightning", "pytorch_lightning"):
        when_imported(package, _quieten_lightning)
    warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
    try:
        _run(vars(arguments))
    except Exception as error:
        if _is_bad_input(error):
            print(f"dpx: {_short(error)}", file=sys.stderr)
            sys.exit(BAD_INPUT)
        if not isinstance(error, DPXError):
            raise
        print(error if isinstance(error, RankFailedError) else f"dpx: {error}", file=sys.stderr)
        sys.exit(1)
