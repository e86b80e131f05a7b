"""Seams for what comes into a run: its seed, its checkpoint and its loaders."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils._pytree import tree_unflatten

from lightning_dpx.checkpoint.entry import KEY, read_entry
from lightning_dpx.checkpoint.files import damage_of, damaged
from lightning_dpx.data.feed import Feed
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.strategies.seams import host
from lightning_dpx.strategies.seams.fetching import require_whole_batches

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


def install(run: "Run") -> None:
    trainer, patches = run.trainer, run.patches
    patches.wrap(trainer, "_run", partial(_start, run))
    # Lightning would inject a DistributedSampler here, and rebuild the loader through its constructor.
    patches.replace(trainer._data_connector, "_prepare_dataloader", lambda dataloader, **_: dataloader)
    for loop, stage, hook in (
        (trainer.fit_loop, "train", "training_step"),
        (trainer.fit_loop.epoch_loop.val_loop, "val", "validation_step"),
        (trainer.validate_loop, "val", "validation_step"),
        (trainer.test_loop, "test", "test_step"),
        (trainer.predict_loop, "predict", "predict_step"),
    ):
        patches.wrap(loop, "setup_data", partial(_set_up_data, run, loop, stage, hook))
        patches.callback(_give_back_loaders, loop)


def _read_checkpoint(run: "Run", path: Any, weights_only: bool | None) -> dict[str, Any] | None:
    strategy = run.strategy
    try:
        with host.find(strategy.namespace, "utilities.migration.pl_legacy_patch")():
            return strategy.load_checkpoint(path, weights_only=weights_only)
    except FileNotFoundError:
        return None  # prepare_data may yet fetch it, so this is left to Lightning.
    except (EOFError, RuntimeError, KeyError, IndexError, pickle.UnpicklingError) as error:
        if "Unsupported global" in str(error):  # The file is sound, and torch's own advice fits.
            raise
        raise damaged(path, f"{type(error).__name__}: {str(error).strip()[-200:]}") from error


def _start(run: "Run", start: Callable[..., Any], model: Any, ckpt_path: Any = None, weights_only: Any = None) -> Any:
    """Read the checkpoint before ``setup``, whose random split needs the checkpoint's seed."""
    strategy, early = run.strategy, []
    damage = damage_of(ckpt_path) if ckpt_path and run.group.rank == 0 else None
    if damage := run.group.broadcast("checking a checkpoint", damage):
        raise damaged(ckpt_path, damage)
    if ckpt_path and (checkpoint := _read_checkpoint(run, ckpt_path, weights_only)) is not None:
        early.append(checkpoint)
        del checkpoint  # This frame lasts as long as the run.
    steps = run.group.exchange("loading a checkpoint", early[0].get("global_step") if early else None)
    if len(set(steps)) > 1:
        raise ConfigurationError(
            f"The ranks were given different checkpoints: by rank, they hold the steps {steps}. Pass the same "
            "ckpt_path everywhere, on a file system that all nodes can read."
        )
    run.choose_seeds(read_entry(early[0]) if early and KEY in early[0] else None)
    run.patches.wrap(
        strategy, "load_checkpoint", lambda load, *args, **kwargs: early.pop() if early else load(*args, **kwargs)
    )
    return start(model, ckpt_path=ckpt_path, weights_only=weights_only)


def _set_up_data(run: "Run", loop: Any, stage: str, hook: str, set_up: Callable[[], None]) -> None:
    fetches_itself = host.takes_iterator(run.module, hook)
    if fetches_itself:
        require_whole_batches(run, hook)
    reloads = run.trainer.reload_dataloaders_every_n_epochs
    run.seed_hooks("loader", stage, run.trainer.current_epoch if reloads else 0)
    run.loaders.begin(stage)
    set_up()
    if (combined := loop._combined_loader) is None:
        return
    run.loaders.settle(stage, one_at_a_time=combined._mode == "sequential")
    for feed in run.loaders.by_stage.get(stage, ()):
        feed.unwraps = fetches_itself
    # Lightning iterates `flattened`. `iterables` is what users get as trainer.train_dataloader: their own loaders.
    combined._iterables = tree_unflatten(_user_loaders(combined), combined._spec)


def _user_loaders(combined: Any) -> list[Any]:
    return [feed.loader if isinstance(feed, Feed) else feed for feed in combined.flattened]


def _give_back_loaders(loop: Any) -> None:
    """A CombinedLoader may be the user's own object."""
    if (combined := loop._combined_loader) is not None:
        combined.flattened = _user_loaders(combined)
