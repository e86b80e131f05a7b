"""Keep weights that turned NaN or infinite from costing a good checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy


def _nonfinite_keys(state: Mapping[str, object]) -> set[str]:
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor) and not is_lazy(value)}
    floats = {key: value for key, value in tensors.items() if value.is_floating_point()}
    dense = {key: value for key, value in floats.items() if value.layout == torch.strided and not value.is_meta}
    return {key for key, value in dense.items() if value.element_size() > 1 and not value.isfinite().all()}


class FiniteGuard:
    """Finds the weights that have diverged. While there are any, only files saved since may be replaced or removed."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        # A mask may hold infinities by design. NaN never does.
        self._by_design = {key for key in _nonfinite_keys(state) if not state[key].isnan().any()}
        self._bad_files: set[str] = set()
        self.bad_keys: set[str] = set()

    def inspect(self, state: Mapping[str, Any]) -> None:
        keys = _nonfinite_keys(state)
        self.bad_keys = {key for key in keys if key not in self._by_design or state[key].isnan().any()}

    def protects(self, path: str) -> bool:
        """Whether an existing file must be left as it is."""
        return bool(self.bad_keys) and path not in self._bad_files

    def written(self, path: str) -> None:
        (self._bad_files.add if self.bad_keys else self._bad_files.discard)(path)
