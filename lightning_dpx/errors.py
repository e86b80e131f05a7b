"""What the package raises and warns with."""

import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import TextIO

import torch
from tqdm import tqdm

FRAMEWORKS = {"torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
FRAMEWORKS |= {"lightning_dpx"}
_ABOVE_STEPS = ("lightning_dpx.step.base", "lightning_dpx.step.engine", "lightning_dpx.step.selector")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

# Collects every ViewError of the batch under way, because the user's code may catch one and go on.
view_errors: ContextVar[list["ViewError"] | None] = ContextVar("view_errors", default=None)


class DPXError(RuntimeError):
    """Base class of this package's errors. Messages give the value, the consequence and the remedy."""


class ConfigurationError(DPXError, ValueError):
    """An option, loader or model that the strategy cannot run as the one-device run."""


class ViewError(ConfigurationError):
    """The global view cannot follow the user's code. Under ``view="auto"`` the run then takes slices."""

    def __init__(self, cause: str, line: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.line = line or users_line()
        if (errors := view_errors.get()) is not None:
            errors.append(self)

    def __str__(self) -> str:
        return f'{self.cause} The global view cannot follow that. To go without it, pass view="slice".'


class NeedsSlicesError(ViewError):
    """A step cannot run under the global view. ``cause`` is the reason for slices, and follows "because"."""

    def __init__(self, cause: str, remedy: str, line: str = "") -> None:
        super().__init__(cause, line)
        self.remedy = remedy

    def __str__(self) -> str:
        return f'The global view cannot run this step, because {self.cause}. {self.remedy} Or pass view="slice".'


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


def is_installed(path: str) -> bool:
    """Whether a source file is Python's own or an installed library's, and not the project's."""
    return path.startswith(_INSTALLED) or "site-packages" in path


def is_projects(module_name: str) -> bool:
    """Whether a module is the project's own, and not Python's or an installed library's."""
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    package = module_name.partition(".")[0]
    return not (package in sys.stdlib_module_names or package == "torch" or is_installed(path))


def package_of(value: object) -> str:
    """The top-level package that a function or a class says it is from."""
    return str(getattr(value, "__module__", None) or "").partition(".")[0]


def users_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The innermost line of the project's code among ``frames`` or on the stack, as "train.py:42".

    A step that stands in a library gives that library's line. Outside any step it is empty.
    """
    of_library = ""
    for frame, number in traceback.walk_stack(sys._getframe(1)) if frames is None else frames:
        module = str(frame.f_globals.get("__name__"))
        if module in _ABOVE_STEPS:
            break
        path = frame.f_code.co_filename
        if module.partition(".")[0] not in FRAMEWORKS and not path.startswith("<"):
            if not is_installed(path):
                return f"{os.path.basename(path)}:{number}"
            of_library = of_library or f"{module}, line {number}"
    return of_library


def line_of(error: BaseException) -> str:
    """The innermost line of the project's code in an error's traceback."""
    return users_line(reversed(list(traceback.walk_tb(error.__traceback__))))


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
