"""Lightning's strategies, as far as ours rely on their private parts."""

from abc import abstractmethod
from collections.abc import Callable
from datetime import timedelta
from functools import partial, wraps
from importlib import import_module
from types import NoneType
from typing import Any

from typing_extensions import override

from lightning_dpx.adapter import tuner
from lightning_dpx.adapter.launch import CallState, Launcher, ScriptLauncher, SpawnLauncher
from lightning_dpx.adapter.lightning_types import CheckpointIO, DDPStrategy, ParallelStrategy, Trainer
from lightning_dpx.adapter.namespace import find
from lightning_dpx.adapter.versions import warn_if_torch_is_untested
from lightning_dpx.parallel.processes import DDPSettings
from lightning_dpx.patching import attributes_set

# Below torch's 25: a large gradient then leaves, and its memory is free again, before the next one is made.
_BUCKET_MEGABYTES = 10


class AdaptedStrategy(ParallelStrategy):
    """A Lightning strategy whose calls go through our launcher, and whose checkpoints through the atomic writer."""

    namespace: str
    atomic_io: type[CheckpointIO]
    calls: CallState

    @abstractmethod
    def run_here(self, trainer: Trainer, call: Callable[[], object]) -> object:
        """Make the Trainer's call in this process, as one of the job's ranks."""

    @override
    def _configure_launcher(self) -> None:
        warn_if_torch_is_untested()
        self._launcher = Launcher(self.calls, self.run_here)  # type: ignore[assignment]

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        """The checkpoint plugin, with the atomic writer wherever Lightning's own would be.

        It is supplied lazily: an own one set at construction would collide with the user's.
        """
        holder: Any = self
        while hasattr(holder._checkpoint_io, "_checkpoint_io"):  # A wrapper, such as AsyncCheckpointIO.
            holder = holder._checkpoint_io
        if type(holder._checkpoint_io) in (NoneType, find(self.namespace, "plugins.TorchCheckpointIO")):
            holder._checkpoint_io = self.atomic_io()
        assert self._checkpoint_io is not None
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io


class AdaptedDDPStrategy(AdaptedStrategy, DDPStrategy):
    """The same for ``DDPStrategy``, with access to the arguments that it keeps private."""

    @property
    def start_method(self) -> str:
        return self._start_method

    @property
    def collective_timeout(self) -> timedelta:
        return self._timeout or timedelta(minutes=30)

    @property
    def backend(self) -> str:
        return self._get_process_group_backend()

    def ddp_settings(self) -> DDPSettings:
        hook = self._ddp_comm_hook
        if hook is not None and self._ddp_comm_wrapper is not None:
            hook = self._ddp_comm_wrapper(hook)
        return DDPSettings(
            local_processes=self.num_processes,
            bucket_bytes=int((self._ddp_kwargs.get("bucket_cap_mb") or _BUCKET_MEGABYTES) * 2**20),
            hook=None if hook is None else partial(hook, self._ddp_comm_state),
            shares_buffers=self._ddp_kwargs.get("broadcast_buffers") is not False,
        )

    @override
    def _configure_launcher(self) -> None:
        warn_if_torch_is_untested()
        tuner.allow_batch_size_search(self.namespace)
        launcher: Launcher
        if self._start_method == "popen":
            launcher = ScriptLauncher(self.calls, self.run_here)
        else:
            launcher = SpawnLauncher(self.calls, self.run_here, self, self.namespace)
        self._launcher = launcher  # type: ignore[assignment]

    @override
    def teardown(self) -> None:
        with attributes_set(self, {"_layer_sync": None}):  # Layers were never converted, so none is converted back.
            super().teardown()


def allow_on_mps(namespace: str, names: list[str]) -> None:
    """Allow our strategies on a Mac's one GPU, where Lightning refuses every parallel strategy.

    Call before a Trainer is made. Other strategies are refused as before, and other machines see no change.
    """
    module = import_module(f"{namespace}.trainer.connectors.accelerator_connector")
    if not module.MPSAccelerator.is_available():
        return
    connector = module._AcceleratorConnector
    check: Callable[..., None] = connector._check_config_and_set_final_flags
    without_mps = type("MPSAccelerator", (module.MPSAccelerator,), {"is_available": staticmethod(bool)})

    @wraps(check)
    def lenient_with_ours(self: object, *, strategy: object, **settings: object) -> None:
        is_ours = isinstance(strategy, AdaptedStrategy) or strategy in names
        with attributes_set(module, {"MPSAccelerator": without_mps} if is_ours else {}):
            check(self, strategy=strategy, **settings)

    connector._check_config_and_set_final_flags = lenient_with_ours
