"""Seams for what comes into a run: its seed, its checkpoint and its loaders."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils._pytree import tree_unflatten

from lightning_dpx.checkpoint.entry import read_seed
from lightning_dpx.data.feed import Feed
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.strategies.seams import host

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


def _start(run: "Run", start: Callable[..., Any], model: Any, ckpt_path: Any = None, weights_only: Any = None) -> Any:
    """Read the checkpoint before ``setup``, whose random split needs the checkpoint's seed."""
    strategy, early = run.strategy, []
    if ckpt_path:
        # A file that prepare_data has yet to fetch is left to Lightning.
        with (
            contextlib.suppress(FileNotFoundError),
            host.find(strategy.namespace, "utilities.migration.pl_legacy_patch")(),
        ):
            early.append(strategy.load_checkpoint(ckpt_path, weights_only=weights_only))
    steps = run.group.exchange("loading a checkpoint", early[0].get("global_step") if early else None)
    if len(set(steps)) > 1:
        raise ConfigurationError(
            f"The ranks were given different checkpoints: by rank, they hold the steps {steps}. Pass the same "
            "ckpt_path everywhere, on a file system that all nodes can read."
        )
    run.choose_seed(read_seed(early[0]) if early else None)
    run.patches.wrap(
        strategy, "load_checkpoint", lambda load, *args, **kwargs: early.pop() if early else load(*args, **kwargs)
    )
    return start(model, ckpt_path=ckpt_path, weights_only=weights_only)


def _set_up_data(run: "Run", loop: Any, stage: str, hook: str, set_up: Callable[[], None]) -> None:
    if "dataloader_iter" in inspect.signature(getattr(run.module, hook)).parameters:
        raise ConfigurationError(
            f"{hook}(dataloader_iter) fetches its own batches, which the strategy cannot weigh or seed. Take a batch "
            'as the argument, or use the strategy "ddp".'
        )
    reloads = run.trainer.reload_dataloaders_every_n_epochs
    run.seed_hooks("loader", stage, run.trainer.current_epoch if reloads else 0)
    run.loaders.begin(stage)
    set_up()
    # Lightning iterates `flattened`. `iterables` is what users get as trainer.train_dataloader: their own loaders.
    if (combined := loop._combined_loader) is not None:
        combined._iterables = tree_unflatten(_user_loaders(combined), combined._spec)


def _user_loaders(combined: Any) -> list[Any]:
    return [feed.loader if isinstance(feed, Feed) else feed for feed in combined.flattened]


def _give_back_loaders(loop: Any) -> None:
    """A CombinedLoader may be the user's own object."""
    if (combined := loop._combined_loader) is not None:
        combined.flattened = _user_loaders(combined)
