"""Lightning's strategies, as far as ours rely on their private parts."""

from abc import abstractmethod
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from typing_extensions import override

from lightning_dpx.adapter import tuner
from lightning_dpx.adapter.launch import CallState, Launcher, ScriptLauncher, SpawnLauncher
from lightning_dpx.adapter.lightning_types import CheckpointIO, DDPStrategy, ParallelStrategy, Trainer
from lightning_dpx.adapter.versions import warn_if_torch_is_untested
from lightning_dpx.adapter.writers import with_atomic_writer
from lightning_dpx.parallel.processes import DDPSettings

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
        """The checkpoint plugin, supplied lazily: an own one set at construction would collide with the user's."""
        return with_atomic_writer(self, self.namespace, self.atomic_io)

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
            launcher = ScriptLauncher(self.calls, self.run_here, self)
        else:
            launcher = SpawnLauncher(self.calls, self.run_here, self, self.namespace, self._start_method)
        self._launcher = launcher  # type: ignore[assignment]

    @override
    def teardown(self) -> None:
        layer_sync = self._layer_sync
        self._layer_sync = None  # Layers were never converted, so none is converted back.
        super().teardown()
        self._layer_sync = layer_sync
