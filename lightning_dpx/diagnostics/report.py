"""What ``verify`` found."""

from __future__ import annotations

import os
from dataclasses import InitVar, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_dpx.diagnostics.drift import measure_drift
from lightning_dpx.diagnostics.short_fit import ShortFit
from lightning_dpx.errors import ConfigurationError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_STEPS = 30
_VIEWS = {"global": "the global view", "slice": "slices"}


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The report of ``verify``. It is true when the runs agree, and prints as the diagnosis."""

    agrees: bool
    devices: int
    steps: int
    precision: str
    gradient_distance: float | None = None  # The largest over the steps, relative to the gradient's size.
    step: int | None = None  # The first that differs, counted from 0.
    difference: str | None = None
    cause: str | None = None
    fix: str | None = None
    fix_options: dict[str, object] | None = None  # Arguments of ``verify`` with which the runs agreed.
    view: str | None = None  # That ran on several devices. None if that run failed before its first step.
    view_reason: str = ""  # Why it was slices.
    evaluation_view: str | None = None  # None if there was no validation.
    dealt: tuple[str, ...] = ()  # The stages whose small batches were dealt to the devices.
    differing: tuple[str, ...] = ()  # All that differs, such as "loss" and "buffers".
    checked: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    fit: InitVar[ShortFit | None] = None  # No field, since it holds the model, which need not be picklable.

    def __post_init__(self, fit: ShortFit | None) -> None:
        vars(self)["fit"] = fit

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "fit": None}

    def __bool__(self) -> bool:
        return self.agrees

    def __str__(self) -> str:
        if self.agrees:
            lines = [
                f"The same run on 1 and {self.devices} devices, over {self.steps} steps in {self.precision} "
                f"(gradients within {self.gradient_distance:.1e} of their size).",
                f"Checked: {', '.join(self.checked)}.",
            ]
        elif self.step is None:
            lines = [f"Not the same run as stock Lightning's on one device: {self.difference}."]
        else:
            lines = [f"Not the same run on 1 and {self.devices} devices. First at step {self.step}: {self.difference}."]
        details = {"Also different": ", ".join(self.differing[1:]), "Cause": self.cause, "Fix": self.fix}
        lines += [f"{name}: {text}." for name, text in details.items() if text]
        if self.view is not None:
            reason = f", because {self.view_reason}" if self.view_reason else ""
            if self.evaluation_view is not None and self.evaluation_view != self.view:
                reason += f"; in validation, {_VIEWS[self.evaluation_view]}"
            lines.append(f"View: {_VIEWS[self.view]}{reason}.")
        if self.dealt:
            lines.append(f"Small batches were dealt to the devices in {' and '.join(self.dealt)}.")
        return "\n".join(lines + [f"Not checked: {each}." for each in self.unchecked])

    def plot(self, path: str | os.PathLike[str] | None = None, *, steps: int = PLOT_STEPS) -> Figure:
        """Draw how far stock DDP and dpx are from the one-device run after each step, and save that to ``path``.

        This trains up to five copies of the model as it is now, in other processes. It needs matplotlib.
        """
        check_plot_request(path, steps)
        if (fit := vars(self)["fit"]) is None:
            raise ConfigurationError(
                "This report is a copy, and has no model to train for the picture. Call plot() on the report that "
                "verify returned, in the process that called it."
            )
        from lightning_dpx.diagnostics.picture import draw

        return draw(fit, measure_drift(fit, steps), path)


def check_plot_request(path: str | os.PathLike[str] | None, steps: int) -> None:
    """Refuse a picture that cannot be made, before the long work."""
    if find_spec("matplotlib") is None:
        raise ConfigurationError(
            'The picture needs matplotlib. Install the plot extra: pip install ".[plot]" in the lightning-dpx clone, '
            "or pip install matplotlib."
        )
    if not isinstance(steps, int) or steps < 1:
        raise ConfigurationError(f"The picture cannot show {steps!r} steps. Pass a whole number of at least 1.")
    if path is None:
        return
    file = Path(path)
    if file.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp") or file.is_dir():
        raise ConfigurationError(f"{file} is no name for a picture. Pass a file that ends in .png, .svg or .pdf.")
    if not file.parent.is_dir():
        raise ConfigurationError(f"{file} cannot be written, because {file.parent} is not a folder. Make it first.")
