"""Importing this needs matplotlib."""

import io

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """A notebook shows it, also where pyplot has never run."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()
