"""Cut a batch of graphs between two graphs, so that no edge leads to another device's nodes.

Any cut gives the same values and draws. This one only spares the exchanges of each layer.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.data.cutting import map_leaves
from lightning_dpx.view.split import Rows

_MOST_LOAD = 1.1  # Of a device's even share. Beyond that, the exchanges cost less than the wait.


def _is_of_graphs(value: object) -> bool:
    """PyTorch Geometric's ``Batch`` tells in ``ptr`` where each graph's nodes begin."""
    ptr = getattr(value, "ptr", None)
    return type(ptr) is Tensor and ptr.ndim == 1 and ptr.dtype == torch.int64 and ptr.is_cpu and len(ptr) > 2


def rows_between_graphs(batch: object, rows_of: Callable[[int], Rows]) -> dict[int, Rows]:
    """For the numbers of nodes and of edges, how many each device gets."""
    found: dict[int, Rows] = {}

    def look_at(graphs: Any) -> None:
        even = rows_of(len(graphs.ptr) - 1)
        ends = [graphs.ptr[[0, *(each.stop for each in even.ranges)]]]
        edges = getattr(graphs, "edge_index", None)
        if isinstance(edges, Tensor) and edges.is_cpu and edges.layout == torch.strided and edges.ndim == 2:
            ends.append((edges[0] < ends[0][:, None]).sum(1))
        for own in ends:
            sizes = [stop - start for start, stop in pairwise(own.tolist())]
            if min(sizes) > 1 and max(sizes) * len(sizes) <= _MOST_LOAD * sum(sizes):
                found[sum(sizes)] = even.resized(sizes)

    map_leaves(batch, look_at, _is_of_graphs)
    return found
