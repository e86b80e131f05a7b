"""The choice between the global view and slices, as the plan, checkpoints and loaders see it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

ViewName = Literal["global", "slice"]


class Reason(NamedTuple):
    """Why a stage takes slices, where that is due to the user's code."""

    cause: str  # It follows "because".
    remedy: str = "Change that to keep the global view."
    line: str = ""  # Such as "train.py:42".

    def __str__(self) -> str:
        return f"{self.cause} ({self.line})" if self.line else self.cause


@dataclass(frozen=True)
class ViewChoice:
    """The view that a stage's next step gets."""

    name: ViewName
    reason: str = ""  # For slices. It follows "because".
    has_run: bool = False  # A step of this stage has finished, maybe before a resume.


class ViewSelector(Protocol):
    """What a loader may do with ``step.selector.Selector``: read its mode, and report a reason for slices."""

    @property
    def is_global(self) -> bool: ...

    @property
    def is_probing(self) -> bool: ...

    @property
    def may_change(self) -> bool: ...

    def report(self, reason: str) -> None: ...


class AlwaysSlices:
    """The selector of a loader that is read outside a run."""

    is_global = is_probing = may_change = False

    def report(self, reason: str) -> None:
        """It has slices already."""
