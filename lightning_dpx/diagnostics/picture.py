"""Draw a drift. matplotlib is imported only then."""

from __future__ import annotations

import math
import os
import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_dpx.diagnostics.drift import Curve, Drift
from lightning_dpx.errors import ConfigurationError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FLOOR = 1e-17  # Where a distance of 0 is drawn, which a logarithmic axis has no place for.
_STOCK = "#c2571a"
_DPX = "#1f6fb2"
_GREY = "#666666"
_VIEWS = {"global": ", global view", "slice": ", on slices", None: ""}
# The model's name and its errors are the user's text: no formula, and searchable in an SVG or a PDF.
_PLAIN_TEXT: dict[Any, Any] = {"text.usetex": False, "svg.fonttype": "none", "pdf.fonttype": 42}


def check_request(path: str | os.PathLike[str] | None, steps: int) -> None:
    """Call before the long work."""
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


def draw(drift: Drift, path: str | os.PathLike[str] | None) -> Figure:
    import matplotlib

    from lightning_dpx.diagnostics.figure import NotebookFigure

    with matplotlib.rc_context(_PLAIN_TEXT):
        figure = NotebookFigure(figsize=(8, 4.5), dpi=130, layout="constrained", facecolor="white")
        title = f"{drift.model} on {drift.devices} devices: how far from the one-device run?"
        figure.suptitle(textwrap.fill(title, 70), x=0.01, ha="left", fontweight="bold", parse_math=False)
        _fill(figure.subplots(), drift)
        figure.supxlabel(_caption(drift), x=0.01, ha="left", fontsize=8, color=_GREY, parse_math=False)
        if path is not None:
            try:
                figure.savefig(path)
            except OSError as error:
                raise ConfigurationError(f"{path} cannot be written: {error.strerror}. Pass another file.") from error
    return figure


def _fill(axes: Axes, drift: Drift) -> None:
    from matplotlib.ticker import MaxNLocator

    _line(axes, drift.stock, "stock DDP", color=_STOCK, marker="s")
    _line(axes, drift.dpx, f"{drift.strategy}{_VIEWS[drift.view]}", color=_DPX, marker="o")
    _line(axes, drift.training, "for scale, moved by training", color=_GREY, linestyle=":")
    axes.set_xlabel("optimizer step")
    axes.set_ylabel("relative distance of the weights")
    axes.set_yscale("log")
    axes.set_ylim(_FLOOR / 3, max(10, axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0, frameon=False)


def _line(axes: Axes, curve: Curve, name: str, **style: Any) -> None:
    distances = list(curve.distances.values())
    ending = f"ends at {distances[-1]:.1e}" if distances else "took no step"
    heights = [max(each, _FLOOR) if math.isfinite(each) else math.nan for each in distances]
    axes.plot(list(curve.distances), heights, label=f"{name}: {ending}", markersize=3, **style)


def _caption(drift: Drift) -> str:
    lines = [
        f"Only devices= changes. Each strategy is compared with its own run on one CPU device, in {drift.precision}."
    ]
    lines.append("Stock DDP gives each device a whole batch of the loader; dpx shares one batch between the devices.")
    if 0 in (*drift.dpx.distances.values(), *drift.stock.distances.values()):
        lines.append(f"A distance of 0 is drawn at {_FLOOR:g}.")
    for name, curve in (("Stock DDP", drift.stock), (drift.strategy, drift.dpx)):
        if curve.error is not None:
            lines.append(textwrap.shorten(f"{name} failed: {curve.error}", 130))
    return "\n".join(lines)
