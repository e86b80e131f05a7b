"""Draw how far each run drifts from one device. Importing this needs matplotlib."""

import io
import math
import os
import textwrap
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_dpx.diagnostics.drift import DIVIDED, TRAINING, Curve
from lightning_dpx.diagnostics.short_fit import STOCK_DDP, ShortFit
from lightning_dpx.errors import ConfigurationError

_FLOOR = 1e-17  # Where a distance of 0 is drawn, which a logarithmic axis has no place for.
_GREY = "#666666"
_STYLES: dict[str, dict[str, Any]] = {
    STOCK_DDP: {"color": "#c2571a", "marker": "s"},
    DIVIDED: {"color": "#7a4fa3", "marker": "^"},
    TRAINING: {"color": _GREY, "linestyle": ":"},
}
# The model's name and its errors are the user's text: no formula, and searchable in an SVG or a PDF.
_PLAIN_TEXT: dict[Any, Any] = {"text.usetex": False, "svg.fonttype": "none", "pdf.fonttype": 42}


class _NotebookFigure(Figure):
    """A figure that a notebook shows, also where pyplot has never run."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def draw(fit: ShortFit, curves: dict[str, Curve], path: str | os.PathLike[str] | None) -> Figure:
    with matplotlib.rc_context(_PLAIN_TEXT):
        figure = _NotebookFigure(figsize=(8, 4.8), dpi=130, layout="constrained", facecolor="white")
        title = f"{type(fit.model).__name__} on {fit.devices} devices: how far from the one-device run?"
        figure.suptitle(textwrap.fill(title, 70), x=0.01, ha="left", fontweight="bold", parse_math=False)
        axes = figure.subplots()
        for name, curve in curves.items():
            distances = list(curve.distances.values())
            ending = f"ends at {distances[-1]:.1e}" if distances else "took no step"
            heights = [max(each, _FLOOR) if math.isfinite(each) else math.nan for each in distances]
            style = _STYLES.get(name, {"color": "#1f6fb2", "marker": "o"})
            axes.plot(list(curve.distances), heights, label=f"{name}: {ending}", markersize=3, **style)
        axes.set(xlabel="optimizer step", ylabel="relative distance of the weights", yscale="log")
        axes.set_ylim(_FLOOR / 3, max(10, axes.get_ylim()[1]))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(axis="y", color="#e5e5e5")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0, frameon=False, fontsize=9)
        figure.supxlabel(_caption(fit, curves), x=0.01, ha="left", fontsize=8, color=_GREY, parse_math=False)
        if path is not None:
            try:
                figure.savefig(path)
            except OSError as error:
                raise ConfigurationError(f"{path} cannot be written: {error.strerror}. Pass another file.") from error
    return figure


def _caption(fit: ShortFit, curves: dict[str, Curve]) -> str:
    precision = "float64" if fit.precision == "64-true" else "float32"
    lines = [
        f"Each strategy is compared with its own run on one CPU device, in {precision}.",
        "Stock DDP gives each device a full batch of the loader; dpx shares one batch between the devices.",
    ]
    if DIVIDED in curves:
        lines.append("With the batch divided by hand, each step of stock DDP has the samples of its one-device run.")
    else:
        lines.append(f"A batch divided by hand needs map-style data, in batches that are a multiple of {fit.devices}.")
    if any(0 in curve.distances.values() for curve in curves.values()):
        lines.append(f"A distance of 0 is drawn at {_FLOOR:g}.")
    lines += [textwrap.shorten(f"{name} failed: {curve.error}", 130) for name, curve in curves.items() if curve.error]
    return "\n".join(lines)
