"""``dpx train``."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from lightning_dpx.adapter.namespace import find
from lightning_dpx.checkpoint.files import is_file
from lightning_dpx.checkpoint.latest import latest_checkpoint
from lightning_dpx.checkpoint.weights import export_weights
from lightning_dpx.cli.job import Job, check_machine
from lightning_dpx.errors import ConfigurationError

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def train(config: DictConfig) -> None:
    check_machine(config)
    folder = Path(HydraConfig.get().runtime.output_dir)
    checkpoint = _checkpoint(config.resume, folder)
    job = Job.of(config)
    trainer = _trainer(job, folder)
    trainer.fit(job.model, job.data, ckpt_path=checkpoint)
    if trainer.is_global_zero:
        export_weights(job.model, folder / "model.pt")
    is_overridden = find(config.strategy.namespace, "utilities.model_helpers.is_overridden")
    sources = [job.model, job.data] if isinstance(job.data, job.lightning.LightningDataModule) else [job.model]
    if is_overridden("test_step", job.model) and any(is_overridden("test_dataloader", each) for each in sources):
        trainer.test(job.model, datamodule=sources[1] if sources[1:] else None)
    if trainer.is_global_zero:
        print(f"Saved the weights to {folder / 'model.pt'}", flush=True)


def _checkpoint(resume: object, folder: Path) -> str | None:
    if resume in (False, None):
        return None
    if resume in ("auto", True):
        return latest_checkpoint(folder)
    found = str(resume) if is_file(str(resume)) else latest_checkpoint(str(resume))
    if found is None:
        raise ConfigurationError(
            f"resume={resume} has no checkpoint to go on from. Pass a run's folder or a .ckpt file."
        )
    return found


def _trainer(job: Job, folder: Path) -> Trainer:
    hardware = job.config.hardware
    callbacks = job.lightning.callbacks
    settings = dict(job.settings)
    own = settings.pop("callbacks", None) or []
    own = list(own.values()) if isinstance(own, dict) else own if isinstance(own, list) else [own]
    own.append(callbacks.LambdaCallback(on_train_start=partial(_describe, folder, OmegaConf.to_yaml(job.config))))
    if settings.get("enable_checkpointing", True) and not any(isinstance(each, callbacks.Checkpoint) for each in own):
        own.append(callbacks.ModelCheckpoint(folder / "checkpoints"))
    logger = find(job.config.strategy.namespace, "loggers.CSVLogger")(folder, name="logs")
    try:
        return job.lightning.Trainer(
            strategy=job.strategy,
            accelerator=hardware.accelerator,
            devices=hardware.devices,
            num_nodes=hardware.num_nodes,
            callbacks=own,
            **{"default_root_dir": folder, "logger": logger, **settings},
        )
    except Exception as error:  # Lightning has error types of its own, and all mean a bad setting here.
        raise ConfigurationError(f"The trainer's settings {settings} are not valid: {error}") from error


def _describe(folder: Path, config: str, trainer: Any, _: object) -> None:
    if trainer.is_global_zero:
        (folder / "config.yaml").write_text(config, encoding="utf-8")
        (folder / "plan.json").write_text(json.dumps(trainer.strategy.plan.to_dict(), indent=2), encoding="utf-8")
