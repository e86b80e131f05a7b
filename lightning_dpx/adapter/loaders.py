"""The sliced loaders of a run, which take the place of the user's inside Lightning's loops."""

from collections.abc import Callable
from dataclasses import replace

from torch.utils._pytree import tree_unflatten

from lightning_dpx.adapter.choosing import Selectors
from lightning_dpx.adapter.hooks import takes_iterator
from lightning_dpx.adapter.lightning_types import CombinedLoader, Trainer, _EvaluationLoop, _FitLoop, _PredictionLoop
from lightning_dpx.call_seeds import HookSeeder
from lightning_dpx.data.routing import own_batch_size, slice_loader
from lightning_dpx.data.sliced_loader import Context, SlicedLoader
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.step.selector import Selector

LoadingLoop = _FitLoop | _EvaluationLoop | _PredictionLoop

STEP_OF_STAGE = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}


class Loaders:
    """The sliced loaders of one Trainer call, by stage."""

    def __init__(self, trainer: Trainer, context: Context, seeder: HookSeeder, selectors: Selectors) -> None:
        self.by_stage: dict[str, list[SlicedLoader]] = {}
        self._trainer = trainer
        self._context = context
        self._seeder = seeder
        self._selectors = selectors
        self._stage = "train"
        self._replaces_stage = False  # The next loader is the first of a new set.
        self._divided: int | None = None

    @property
    def training(self) -> list[SlicedLoader]:
        return self.by_stage.get("train", [])

    def set_up(self, loop: LoadingLoop, stage: str, setup_data: Callable[[], None]) -> None:
        """Run a loop's own ``setup_data``, which calls ``slice`` for each loader if it loads any."""
        trainer = self._trainer
        context = self._context
        fetches_itself = takes_iterator(trainer.lightning_module, STEP_OF_STAGE[stage])
        if fetches_itself and (context.layout.devices > 1 or context.options.micro_batch_size is not None):
            raise ConfigurationError(
                f"{STEP_OF_STAGE[stage]}(dataloader_iter) fetches its own batches, so the strategy cannot tell what "
                "its slices or micro-batches weigh. Take a batch as the argument, run on one device, or use the "
                'strategy "ddp".'
            )
        if fetches_itself:
            self._selector(stage).report(f"{STEP_OF_STAGE[stage]} fetches its own batches")
        reloads = vars(trainer)["reload_dataloaders_every_n_epochs"]
        self._seeder.seed("loader", stage, trainer.current_epoch if reloads else 0)
        self._stage = stage
        self._replaces_stage = True
        setup_data()
        combined = loop._combined_loader
        if combined is None:
            return

        wants_dealing = stage == "predict" or (stage != "train" and context.options.deal_batches is True)
        can_deal = combined._mode == "sequential" and context.layout.devices > 1
        for sliced in self.by_stage.get(stage, ()):
            sliced.may_deal = wants_dealing and can_deal
            sliced.unwraps = fetches_itself
            sliced.say_if_devices_idle()
        # Lightning iterates `flattened`. `iterables` is what users get as trainer.train_dataloader: their own loaders.
        combined._iterables = tree_unflatten(_user_loaders(combined), combined._spec)

    def slice(self, loader: object) -> SlicedLoader:
        stage = self._stage
        if self._replaces_stage:
            self._replaces_stage = False
            self.close(stage)
        if isinstance(loader, SlicedLoader):  # From a CombinedLoader that is read again.
            loader = loader.loader
        context = replace(self._context, view=self._selector(stage))
        if stage != "train" and self.training:
            context = replace(context, measured_workers=self.training[0].workers)
        known = self.by_stage.setdefault(stage, [])
        name = f"{stage} {len(known)}" if known else stage
        opted_out = not self._trainer._accelerator_connector.use_distributed_sampler
        known.append(slice_loader(loader, name, context, opted_out=opted_out, declared=self._declared(stage, loader)))
        return known[-1]

    def _selector(self, stage: str) -> Selector:
        return self._selectors.training if stage == "train" else self._selectors.evaluation

    def _declared(self, stage: str, loader: object) -> int | None:
        """The batch size that the project declares, if its loaders have that size divided by the world size."""
        if stage != "train" and self.training:
            return self._divided
        for holder in (vars(self._trainer)["datamodule"], self._trainer.lightning_module):
            for size in (getattr(holder, "batch_size", None), getattr(holder, "hparams", {}).get("batch_size")):
                if isinstance(size, int) and size != own_batch_size(loader) == size // self._context.group.size:
                    self._divided = size
                    return size
        return None

    def close(self, stage: str | None = None) -> None:
        """End the workers of all stages, or drop one stage's loaders."""
        stages = self.by_stage.values() if stage is None else [self.by_stage.pop(stage, [])]
        for known in stages:
            for sliced in known:
                sliced.close()


def _user_loaders(combined: CombinedLoader) -> list[object]:
    return [each.loader if isinstance(each, SlicedLoader) else each for each in combined.flattened]


def give_back_loaders(loop: LoadingLoop) -> None:
    """Put the user's loaders back into a loop's CombinedLoader, which may be the user's own object."""
    if (combined := loop._combined_loader) is not None:
        combined.flattened = _user_loaders(combined)
