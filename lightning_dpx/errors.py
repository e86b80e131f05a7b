"""What the package raises and warns with."""

import sys
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TextIO

import torch
from tqdm import tqdm

# Collects every ViewError of the batch under way, because the user's code may catch one and go on.
view_errors: ContextVar[list["ViewError"] | None] = ContextVar("view_errors", default=None)


class DPXError(RuntimeError):
    """Base class of this package's errors. Messages give the value, the consequence and the remedy."""


class ConfigurationError(DPXError, ValueError):
    """An option, loader or model that the strategy cannot run as the one-device run."""


class ViewError(ConfigurationError):
    """The global view cannot follow the user's code. Under ``view="auto"`` the run then takes slices."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause
        if (errors := view_errors.get()) is not None:
            errors.append(self)

    def __str__(self) -> str:
        return f'{self.cause} The global view cannot follow that. To go without it, pass view="slice".'


class NeedsSlicesError(ViewError):
    """A step cannot run under the global view. ``cause`` is the reason for slices, as the plan gives it."""

    def __str__(self) -> str:
        return f'The global view cannot run this step, because {self.cause}. Change that, or pass view="slice".'


class UnknownOptionError(ConfigurationError, TypeError):
    """A keyword argument that the strategy does not have."""


class OutOfStepError(DPXError):
    """Ranks reached different collective operations, which would otherwise hang or mix up their data."""

    tags: Sequence[str] = ()  # What the ranks were doing.


class RankFailedError(DPXError):
    """Another rank raised or died."""


class CheckpointError(DPXError, OSError):
    """A checkpoint could not be written or read."""


class NonFiniteLossError(DPXError, FloatingPointError):
    """The loss was NaN or infinite under ``on_nonfinite="error"``."""


class DPXWarning(UserWarning):
    """Something makes this run differ from the one-device run, or from the unbroken run."""


class IdleDevicesWarning(DPXWarning):
    """The result is the same, but some devices add no speed."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a GPU's or the CPU's allocator has failed."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    text = str(error).lower()
    return "out of memory" in text or "can't allocate memory" in text


def warn(message: str, category: type[DPXWarning] = DPXWarning) -> None:
    warnings.warn(message, category, stacklevel=2)


def add_note(error: BaseException, note: str) -> None:
    """Add a line to the end of an error's traceback. Python 3.10 has no notes, so there it is printed at once."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        say(f"dpx: {note}", sys.stderr)


def say(text: str, file: TextIO | None = None) -> None:
    """Print above any progress bar. It is one write: in Jupyter, rich recurses without end on half a line."""
    stream = file or sys.stdout
    tqdm.write(f"{text}\n", file=stream, end="")
    stream.flush()


class Notes:
    """The notes and warnings of a run. Each topic is said once, by one rank, and kept for the plan."""

    def __init__(self, *, speaks: bool) -> None:
        self._speaks = speaks
        self.by_topic: dict[str, str] = {}

    def add(self, topic: str, message: str) -> None:
        """Keep a note for the plan, which prints it."""
        self.by_topic.setdefault(topic, message)

    def warn(self, topic: str, message: str, category: type[DPXWarning] = DPXWarning) -> None:
        """Keep a note and also warn now, for what turns up once the run is under way."""
        if topic not in self.by_topic:
            self.by_topic[topic] = message
            if self._speaks:
                warn(message, category)
