"""The ``state_dict`` that a loader keeps of its place in a stream."""

import os
import pickle
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from torch.utils.data import DataLoader

from lightning_dpx.data.loader_copy import stop_workers
from lightning_dpx.data.streams import libraries


def is_stateful(thing: object) -> bool:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))


class OwnState:
    """The interface to a loader's own state. This base class serves loaders that have none."""

    seeks = False  # Loading a state takes the loader to a place within a pass.

    def take(self) -> bytes | None:
        return None

    def take_for_undo(self) -> bytes | None:
        """The state that takes back a ``load``, if ``forget`` is not enough."""
        return self.take()

    def load(self, state: bytes) -> None:
        """Make the next pass go on from a state that was taken within a pass."""

    def rewind(self, state: bytes, start_pass: Callable[[], object]) -> None:
        """Make the next pass the one that followed a state taken between passes."""
        self.load(state)
        self.forget()

    def forget(self) -> None:
        """Keep a state that was loaded for one pass from applying to the next one too."""


class _LoaderState(OwnState):
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._dataset: Any = getattr(loader, "dataset", None)
        # torch's own iterator tells the loader nothing of the dataset's copies in its workers.
        self.seeks = not (type(loader).__iter__ is DataLoader.__iter__ and loader.num_workers)

    def take(self) -> bytes:
        return pickle.dumps(self._loader.state_dict())

    def load(self, state: bytes) -> None:
        self._loader.load_state_dict(pickle.loads(state))

    def forget(self) -> None:
        if libraries.is_from(self._dataset, "datasets"):  # Hugging Face would start each later epoch there too.
            self._dataset.load_state_dict(None)
            stop_workers(self._loader)


class _LitDataState(_LoaderState):
    def load(self, state: bytes) -> None:
        """Load it for the dataset's world size. The loader would take the job's, also for unsharded data."""
        ranks = max(size for _, size in libraries.litdata_shards(self._dataset))
        with patch.dict(os.environ, WORLD_SIZE=str(ranks)):
            super().load(state)

    def forget(self) -> None:
        self._loader.restore = False  # It would do this at a StopIteration, which Lightning does not ask for.


class _TorchdataState(_LoaderState):
    @property
    def _outlasts_pass(self) -> bool:
        """Whether the dataset takes a state from one pass into the next."""
        is_kept = self._loader.persistent_workers or not self._loader.num_workers
        return is_kept and is_stateful(self._dataset) and not libraries.is_from(self._dataset, "datasets")

    def take_for_undo(self) -> bytes | None:
        return self.take() if self._outlasts_pass else None

    def forget(self) -> None:
        super().forget()
        self._loader.next_iter_state = None

    def rewind(self, state: bytes, start_pass: Callable[[], object]) -> None:
        """Restore only what the dataset carries into the next pass. torchdata would go on with the old one."""
        loader = self._loader
        if self._outlasts_pass:
            loader.load_state_dict({**pickle.loads(state), "_iterator_finished": False})
            start_pass()
        self.forget()


class _LitDataEpoch(OwnState):
    """The state of LitData datasets in a plain loader: the count of epochs that they shuffle by."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts

    def take(self) -> bytes:
        return pickle.dumps([part.current_epoch for part in self._parts])

    def load(self, state: bytes) -> None:
        for part, epoch in zip(self._parts, pickle.loads(state)):
            part.current_epoch = epoch


def own_state(loader: object) -> OwnState:
    parts = libraries.litdata_parts(getattr(loader, "dataset", None))
    if not is_stateful(loader):
        return _LitDataEpoch(parts) if parts else OwnState()
    if isinstance(loader, DataLoader) and libraries.is_from(loader, "torchdata"):
        return _TorchdataState(loader)
    return _LitDataState(loader) if parts and libraries.is_from(loader, "litdata") else _LoaderState(loader)
