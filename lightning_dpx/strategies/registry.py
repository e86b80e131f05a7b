"""The strategies' names."""

from typing import Any

from lightning_dpx.adapter.apple import allow_on_mps
from lightning_dpx.strategies.base import SameRun
from lightning_dpx.strategies.ddp import NAMES


def register(registry: Any, ddp: type[SameRun], dp: type[SameRun]) -> None:
    allow_on_mps(ddp.namespace, [*NAMES.values(), "dpx_dp"])
    for start_method, name in NAMES.items():
        description = f"The same run on any number of devices, in processes started by {start_method}"
        registry.register(name, ddp, description=description, override=True, start_method=start_method)
    registry.register("dpx_dp", dp, description="The same run on any number of devices, in threads", override=True)
