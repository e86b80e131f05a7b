"""During validation a model may hold other weights than those that it trains, such as their moving average."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_dpx.adapter.hooks import BEFORE_VALIDATION, UserHooks
from lightning_dpx.adapter.lightning_types import LightningModule, WeightAveraging
from lightning_dpx.sync.module_state import digest


class ValidationWeights:
    """Tracks which weights are in the model during validation, so that checkpoints hold the trained ones.

    Lightning's ``WeightAveraging`` can be asked to swap back. A swap by the user's own hooks can only be seen.
    """

    def __init__(self, module: LightningModule, hooks: UserHooks) -> None:
        self._module = module
        self._hooks = hooks
        self._swapped: list[WeightAveraging] = []
        self._trained: list[str] | None = None  # A digest of the weights before this validation.

    def note_swap(self, callback: WeightAveraging) -> None:
        if callback in self._swapped:
            self._swapped.remove(callback)
        else:
            self._swapped.append(callback)

    def before_validation(self) -> None:
        if self._hooks.any_of(*BEFORE_VALIDATION):
            self._trained = digest(self._module.parameters())

    def after_validation(self) -> None:
        self._trained = None

    def swap_back(self) -> None:
        for callback in self._swapped[::-1]:
            callback._swap_models(self._module)

    @contextmanager
    def trained(self) -> Iterator[None]:
        swapped = list(self._swapped)
        self.swap_back()
        try:
            yield
        finally:
            for callback in swapped:
                callback._swap_models(self._module)

    def are_out_of_reach(self) -> bool:
        """Whether a checkpoint saved now would hold the wrong weights."""
        if self._trained is None:
            return False
        with self.trained():
            return self._trained != digest(self._module.parameters())
