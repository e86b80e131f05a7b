"""``dpx train``."""

import inspect
import json
import pickle
import shutil
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.namespace import find
from lightning_dpx.checkpoint.entry import Checkpoint
from lightning_dpx.checkpoint.files import writing
from lightning_dpx.checkpoint.finite import FiniteGuard
from lightning_dpx.checkpoint.weights import export_weights
from lightning_dpx.cli.job import Job
from lightning_dpx.cli.recorded_config import RecordedConfig
from lightning_dpx.cli.run_folder import KEY, WEIGHTS, RunFolder
from lightning_dpx.cli.settings import check_machine, prepare
from lightning_dpx.cli.starting import Start, choose_start
from lightning_dpx.errors import ConfigurationError, DPXError, say
from lightning_dpx.patching import Patches


def train(config: DictConfig) -> None:
    """Fit, export the weights, and test if the model and data can."""
    hydra = HydraConfig.get()
    hydras_files = {
        ".hydra/config.yaml": OmegaConf.to_yaml(config),
        ".hydra/hydra.yaml": OmegaConf.to_yaml({"hydra": hydra}),
        ".hydra/overrides.yaml": OmegaConf.to_yaml(hydra.overrides.task),
    }
    recorded = prepare(config)
    check_machine(config)
    folder = RunFolder(Path(hydra.runtime.output_dir))
    start = choose_start(config, recorded, folder)
    replaced = [] if start.continues_folder else folder.files()
    replaced = [path for path in replaced if path != Path(start.checkpoint or "").absolute()]
    recorder = Recorder(folder, start, recorded, hydras_files, replaced)
    job = Job(config)
    trainer = _trainer(job, recorder)
    with _locked(folder.path) if trainer.is_global_zero else nullcontext():
        if trainer.is_global_zero:
            say(f"dpx: {start.message}")
        guard = FiniteGuard(job.model.state_dict())
        _fit(job, trainer, start)
        guard.inspect(job.model.state_dict())
        if guard.bad_keys:
            if trainer.is_global_zero:
                raise _diverged(sorted(guard.bad_keys), folder)
            return
        if trainer.is_global_zero:
            export_weights(job.model, folder.path / WEIGHTS)
        is_overridden = find(trainer, "utilities.model_helpers.is_overridden")
        datamodule = job.data if isinstance(job.data, job.lightning.LightningDataModule) else None
        has_data = any(is_overridden("test_dataloader", each) for each in (job.model, datamodule))
        if is_overridden("test_step", job.model) and has_data:
            trainer.test(job.model, datamodule=datamodule)
    if trainer.is_global_zero:
        print(f"Saved the weights to {folder.path / WEIGHTS}", flush=True)


@dataclass
class Recorder:
    """The Trainer's hooks that write the folder's record, once the run is sure to train, and keep secrets out."""

    folder: RunFolder
    start: Start
    config: RecordedConfig
    hydras_files: dict[str, str]
    replaced: list[Path]  # The files of the folder's earlier run.
    has_written: bool = False

    def setup(self, trainer: Trainer, _: object, stage: str) -> None:
        def save(original: Callable[..., None], checkpoint: Checkpoint, *args: object, **kwargs: object) -> None:
            if not self.has_written:  # As after SIGTERM in the sanity check.
                self._write(trainer)
            checkpoint[KEY] = {**json.loads(self.start.record.to_json()), "config": self.config.yaml}
            for name in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
                checkpoint[name] = self.config.without_secrets(checkpoint[name])
            original(checkpoint, *args, **kwargs)

        def log(original: Callable[..., None], params: object, *args: object, **kwargs: object) -> None:
            original(self.config.without_secrets(params), *args, **kwargs)

        if stage == "fit" or "save_checkpoint" not in vars(trainer.strategy):  # Spawned ranks get new copies.
            patches = Patches()  # They stay for as long as the Trainer does.
            patches.wrap(trainer.strategy, "save_checkpoint", save)
            for logger in trainer.loggers:
                patches.wrap(logger, "log_hyperparams", log)

    def on_train_start(self, trainer: Trainer, _: object) -> None:
        if trainer.ckpt_path and self.start.checkpoint is None:
            raise ConfigurationError(
                f"This is to be a new run, and Lightning has resumed from {trainer.ckpt_path} by itself. Move that "
                "file, or pass another hydra.run.dir."
            )
        if not (self.start.continues_folder and trainer.fit_loop.done):
            self._write(trainer)

    def on_fit_end(self, trainer: Trainer, _: object) -> None:
        if not (self.has_written or self.start.continues_folder):
            self._write(trainer)
        if trainer.global_step == self.start.step and trainer.is_global_zero:
            remedy = "To train on, raise trainer.max_epochs" if self.start.step else "Check the data and its limits"
            say(f"dpx: no step was left to take after step {self.start.step}. {remedy}")

    def _write(self, trainer: Any) -> None:
        self.has_written = True
        if not trainer.is_global_zero:
            return
        for path in self.replaced:
            moved = self.folder.earlier / path.relative_to(self.folder.path)
            moved.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, moved)
        if self.replaced:
            self.replaced = []
            say(f"dpx: moved the folder's earlier run to {self.folder.earlier}")
        record = self.start.record
        given = [trainer.default_root_dir, *(getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks)]
        folders = [str(each) for each in given if each]
        root = self.folder.path.resolve()  # A folder inside it may be a link to somewhere else.
        elsewhere = [each for each in folders if "://" in each or not Path(each).resolve().is_relative_to(root)]
        record.checkpoint_folders = sorted({*record.checkpoint_folders, *elsewhere})
        plan = json.dumps(trainer.strategy.plan.to_dict(), indent=2)
        own = {"plan.json": plan, "run.json": record.to_json(), "config.yaml": self.config.yaml}
        for name, text in (own | self.hydras_files).items():
            with writing(self.folder.path / name) as file:
                file.write(text.encode())


def _trainer(job: Job, recorder: Recorder) -> Trainer:
    """The job's Trainer, which keeps its logs and checkpoints in the folder unless the config says otherwise."""
    folder, kinds = recorder.folder.path, job.lightning.callbacks
    hooks = {name: getattr(recorder, name) for name in ("setup", "on_train_start", "on_fit_end")}
    callbacks = [*(job.settings.get("callbacks") or ()), kinds.LambdaCallback(**hooks)]
    defaults: dict[str, object] = {"default_root_dir": str(folder)}
    if not job.settings.get("barebones"):
        defaults["logger"] = job.lightning.loggers.CSVLogger(folder, "logs")
        has_saver = any(isinstance(each, kinds.Checkpoint) for each in callbacks)
        if job.settings.get("enable_checkpointing") is not False and not has_saver:
            callbacks.append(kinds.ModelCheckpoint(str(folder / "checkpoints")))
    hardware: Any = OmegaConf.to_container(job.config.hardware)
    defaults |= {name: hardware[name] for name in ("accelerator", "devices", "num_nodes")}
    return job.trainer(**{**defaults, **job.settings, "strategy": job.strategy, "callbacks": callbacks})


def _locked(folder: Path) -> AbstractContextManager[object]:
    """Lock the folder, since two jobs in it would replace each other's files. The lock ends with its process."""
    try:
        return FileLock(folder / ".dpx-run.lock").acquire(timeout=1)
    except Timeout:
        raise ConfigurationError(f"Another job is training in {folder}. Pass another hydra.run.dir.") from None
    except (OSError, NotImplementedError):  # Some file systems have no locks.
        return nullcontext()


def _fit(job: Job, trainer: Trainer, start: Start) -> None:
    # Hyperparameters can be any objects, and unpickling those runs code. Only the folder's own run is trusted.
    trusts = start.continues_folder and "weights_only" in inspect.signature(trainer.fit).parameters
    options: dict[str, Any] = {"weights_only": False} if trusts else {}
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    try:
        trainer.fit(job.model, job.data, ckpt_path=start.checkpoint, **options)
    except pickle.UnpicklingError as error:
        if start.checkpoint is None or "Unsupported global" not in str(error):
            raise
        raise ConfigurationError(
            f"{start.checkpoint} holds Python objects, whose loading runs code. If you trust it, resume in its own "
            "folder with hydra.run.dir, or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
        ) from error


def _diverged(bad_keys: list[str], folder: RunFolder) -> DPXError:
    weights, earlier = folder.path / WEIGHTS, folder.earlier / WEIGHTS
    if earlier.exists():
        shutil.copy2(earlier, weights)
    origin = f", from the run in {folder.earlier}" if earlier.exists() else ""
    outcome = f"{weights} is left as it was{origin}" if weights.exists() else f"No {WEIGHTS} is written"
    return DPXError(f"The run has diverged: the weights {bad_keys[:3]} are not finite. {outcome}.")
