"""Whether a stage's steps see the global batch or their slices, and why."""

from dataclasses import dataclass
from typing import Literal

from lightning_dpx.errors import ConfigurationError

ViewName = Literal["global", "slice"]


@dataclass(eq=False, kw_only=True)
class ViewChoice:
    """Of training, or of evaluation. It is alike on all ranks, and only ever changes from the global view to slices."""

    is_global: bool
    may_change: bool = False
    reason: str = ""  # For slices. It follows "because".
    last_used: ViewName | None = None  # By a finished step of this run, also before a resume.
    has_passed_trial: bool = False  # In this call.

    @classmethod
    def of_option(cls, view: str) -> "ViewChoice":
        if view == "slice":
            return cls(is_global=False, reason='of view="slice"')
        return cls(is_global=True, may_change=view == "auto")

    @property
    def name(self) -> ViewName:
        return "global" if self.is_global else "slice"

    @property
    def is_on_trial(self) -> bool:
        return self.is_global and self.may_change and not self.has_passed_trial

    def take_slices(self, reason: str) -> None:
        if not self.is_global:
            return
        if not self.may_change:
            raise ConfigurationError(
                f'view="global" cannot show the step one global batch, because {reason}. Change that, or leave the '
                "option out to take slices."
            )
        self.is_global = False
        self.reason = reason
