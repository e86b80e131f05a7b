"""Where a stream stands on one rank."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Bookmark:
    """A stream's place just after one batch.

    Each batch has its own, so that reading ahead does not move the place that a checkpoint gets. The loader's states
    are pickled, because a loader may go on changing the dict that it returned.
    """

    before_pass: bytes | None = None  # The loader's own state when the previous pass was over.
    state: bytes | None = None  # Its state after this batch. None: the pass has to be read again up to here.
    taken: dict[int, int] = field(default_factory=dict)  # How many items each worker has given in this pass.
    checksum: int | None = None  # Of this batch.
    next_checksum: int | None = None  # Of the batch after it, if that has been read.

    def to_dict(self) -> dict[str, Any]:
        """The fields for a checkpoint. States are unpickled, so that ``weights_only=True`` sees what is in them."""
        return _with_states(vars(self), pickle.loads)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Bookmark":
        return cls(**_with_states(saved, pickle.dumps))


def _with_states(values: dict[str, Any], convert: Callable[[Any], object]) -> dict[str, Any]:
    return values | {name: convert(values[name]) for name in ("before_pass", "state") if values[name] is not None}
