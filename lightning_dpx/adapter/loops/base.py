"""What all our loops have in common."""

from lightning_dpx.adapter.class_swap import SwappedIn
from lightning_dpx.adapter.loaders import Loaders
from lightning_dpx.adapter.steps import Steps


class Loop(SwappedIn):
    """A loop over sliced loaders, which runs steps and stops between them on a signal."""

    loaders: Loaders
    steps: Steps
