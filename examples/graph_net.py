"""A graph net from PyTorch Geometric, with BatchNorm and dropout: python examples/graph_net.py [DEVICES] [GRAPHS]

It learns how many triangles a graph has. The step sees the whole batch of graphs, and each device works on its share of
the nodes and edges. Between layers, only the nodes of graphs that lie across a cut travel.
"""

import sys

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, global_mean_pool
from torch_geometric.utils import dense_to_sparse

import lightning_dpx  # noqa: F401  Registers the strategies' names.


def random_graph() -> Data:
    nodes = int(torch.randint(8, 20, ()))
    links = (torch.rand(nodes, nodes) < 0.2 + 0.3 * torch.rand(())).triu(1).double()
    links = links + links.T
    triangles = (links @ links @ links).trace() / 6
    return Data(x=links.sum(1, keepdim=True), edge_index=dense_to_sparse(links)[0], y=triangles.log1p()[None])


class TriangleCounter(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = GIN(in_channels=1, hidden_channels=32, num_layers=3, dropout=0.1, norm="batch_norm")
        self.head = nn.Linear(32, 1)

    def loss(self, graphs: Batch) -> Tensor:
        nodes = self.net(graphs.x, graphs.edge_index)
        return F.mse_loss(self.head(global_mean_pool(nodes, graphs.batch))[:, 0], graphs.y)

    def training_step(self, graphs: Batch) -> Tensor:
        return self.loss(graphs)

    def validation_step(self, graphs: Batch) -> None:
        self.log("val_loss", self.loss(graphs), batch_size=graphs.num_graphs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.8)


if __name__ == "__main__":
    devices = int(sys.argv[1]) if sys.argv[1:] else 2
    count = int(sys.argv[2]) if sys.argv[2:] else 1000
    pl.seed_everything(0)
    train = DataLoader([random_graph() for _ in range(count)], batch_size=32, shuffle=True)
    val = DataLoader([random_graph() for _ in range(count // 5)], batch_size=32)
    trainer = pl.Trainer(
        strategy="dpx_ddp",
        accelerator="cpu",
        devices=devices,
        precision="64-true",
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(TriangleCounter(), train, val)
    if trainer.is_global_zero:
        print(f"\nresult: {trainer.callback_metrics['val_loss']:.12f} mean squared error")
