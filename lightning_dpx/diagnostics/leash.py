"""Keep runs on one path, so that rounding cannot build up and look like a fault.

Adam turns the rounding noise of a gradient that should be zero into a full step. So each run's own gradients are
noted, and then its optimizer gets those of the one-device run. From there on, weights, buffers and metrics can differ
only for a real reason.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor


class Leash(NamedTuple):
    folder: Path
    leads: bool

    def align(self, name: str, gradients: dict[str, Tensor]) -> None:
        """Overwrite ``gradients`` with those that the leading run has under this name."""
        path = self.folder / f"{name}.pt"
        dense = {key: each for key, each in gradients.items() if each.is_floating_point() and not each.is_sparse}
        if self.leads:
            # The leader takes the rounded values too. After a NaN there would be nothing left to compare.
            shared = {key: each.nan_to_num(0, 0, 0).bfloat16() for key, each in dense.items()}
            torch.save(shared, path)
        else:
            shared = torch.load(path, weights_only=True) if path.exists() else {}
        with torch.no_grad():
            for key in dense.keys() & shared.keys():
                if dense[key].shape == shared[key].shape:
                    dense[key].copy_(shared[key])
