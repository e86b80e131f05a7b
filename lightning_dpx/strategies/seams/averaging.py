"""During validation a model may hold other weights than those that it trains, such as their moving average."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_dpx.patching import Patches
from lightning_dpx.strategies.seams import host
from lightning_dpx.sync.module_state import digest

_HOOKS_THAT_MAY_SWAP = ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")


class ValidationWeights:
    """Lightning's ``WeightAveraging`` can be asked to swap back. A swap by the user's own hooks can only be seen."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._swapped: list[Any] = []
        self._trained: list[str] | None = None  # A digest of the weights before this validation.

    def install(self, patches: Patches) -> None:
        trainer = self._trainer
        for callback in host.callbacks_of(trainer, "WeightAveraging"):
            patches.after(callback, "_swap_models", partial(self._note_swap, callback))
        patches.wrap(trainer, "save_checkpoint", self._with_trained_weights)
        if host.has_user_hook(trainer, _HOOKS_THAT_MAY_SWAP):
            patches.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", self._validate)

    def _note_swap(self, callback: Any) -> None:
        if callback in self._swapped:
            self._swapped.remove(callback)
        else:
            self._swapped.append(callback)

    def _validate(self, validate: Callable[[], Any]) -> Any:
        self._trained = digest(self._trainer.lightning_module.parameters())
        results = validate()
        self._trained = None
        return results

    def swap_back(self) -> None:
        for callback in self._swapped[::-1]:
            callback._swap_models(self._trainer.lightning_module)

    def _with_trained_weights(self, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        swapped = list(self._swapped)
        self.swap_back()
        try:
            return action(*args, **kwargs)
        finally:
            for callback in swapped:
                callback._swap_models(self._trainer.lightning_module)

    def are_out_of_reach(self) -> bool:
        """Whether a checkpoint saved now would hold the wrong weights."""
        if self._trained is None:
            return False
        return bool(self._trained != self._with_trained_weights(digest, self._trainer.lightning_module.parameters()))
