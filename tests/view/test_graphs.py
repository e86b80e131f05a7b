"""Graph nets from PyTorch Geometric give the one-device run, and their layers do not gather."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_dpx.data.fingerprint import sparse_checksum
from lightning_dpx.view.graph_batches import rows_between_graphs
from lightning_dpx.view.split import even_rows
from view.sharing import Model, assert_shared

geometric = pytest.importorskip("torch_geometric")
gnn, Batch, Data = geometric.nn, geometric.data.Batch, geometric.data.Data

WIDTH = 16


def graph(nodes):
    """A ring with chords."""
    sources = torch.arange(nodes).repeat(2)
    targets = torch.cat([torch.arange(nodes).roll(1), torch.randint(nodes, (nodes,))])
    edges = geometric.utils.to_undirected(geometric.utils.remove_self_loops(torch.stack([sources, targets]))[0])
    x, pos, edge_attr = (torch.randn(count, 4).double() for count in (nodes, nodes, edges.shape[1]))
    return Data(x, edges, edge_attr, torch.randint(3, (1,)), pos, labels=torch.randint(3, (nodes,)))


def small_graphs():
    return geometric.loader.DataLoader([graph(5 + number % 7) for number in range(18)], 8)


def one_large_graph():
    return DataLoader([graph(101)] * 2, None)


def mlp(inputs=WIDTH):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def nodes_of(model, batch, **edges):
    x = model.first(batch.x)
    for conv in model.convs:
        x = F.dropout(conv(x, batch.edge_index, **edges).tanh(), 0.2)
    return x


def of_graphs(pool=gnn.global_add_pool, **names):
    def step(model, batch):
        x = nodes_of(model, batch, **{name: batch[key] for name, key in names.items()})
        return F.cross_entropy(model.head(pool(x, batch.batch)), batch.y)

    return step


def of_masked_nodes(model, batch):
    mask = batch.x[:, 0] > 0
    return F.cross_entropy(model.head(nodes_of(model, batch))[mask], batch.labels[mask])


class Filtered(gnn.MessagePassing):
    """Weighs each message by its edge's length, as SchNet does."""

    def __init__(self):
        super().__init__()
        self.filter, self.update_layer = nn.Linear(1, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, edge_index, lengths):
        return self.update_layer(self.propagate(edge_index, x=x, weights=self.filter(lengths).tanh()))

    def message(self, x_j, weights):
        return x_j * weights


def with_forces(model, batch):
    positions = batch.pos.requires_grad_()
    lengths = (positions[batch.edge_index[0]] - positions[batch.edge_index[1]]).norm(dim=1, keepdim=True)
    energies = gnn.global_mean_pool(model.head(nodes_of(model, batch, lengths=lengths))[:, 0], batch.batch)
    (gradient,) = torch.autograd.grad(energies.sum(), positions, create_graph=True)
    return F.mse_loss(energies, batch.y.double()) + F.mse_loss(-gradient, batch.x)


def case(conv, step, data=small_graphs):
    def parts():
        convs = nn.ModuleList([conv(), conv()])
        return {"first": nn.Linear(4, WIDTH), "convs": convs, "head": nn.Linear(WIDTH, 3)}

    return lambda: (Model(step, parts), data())


CASES = {
    "GIN": case(lambda: gnn.GINConv(mlp(), train_eps=True), of_graphs()),
    "GINE": case(lambda: gnn.GINEConv(mlp(), edge_dim=4), of_graphs(gnn.global_mean_pool, edge_attr="edge_attr")),
    "GAT": case(lambda: gnn.GATConv(WIDTH, 8, 2, dropout=0.3), of_graphs(gnn.global_max_pool)),
    "EdgeConv": case(lambda: gnn.EdgeConv(mlp(2 * WIDTH)), of_graphs()),
    "GCN": case(lambda: gnn.GCNConv(WIDTH, WIDTH), of_masked_nodes, one_large_graph),
    "SAGE": case(lambda: gnn.SAGEConv(WIDTH, WIDTH), of_masked_nodes, one_large_graph),
    "forces": case(Filtered, with_forces),
}


@pytest.mark.slow
def test_each_is_the_one_device_run_with_dropout_and_is_shared():
    assert_shared(CASES, others=[("ddp", 3), ("dp", 2)], most_gathered=64)


def test_graphs_have_a_checksum_of_their_content():
    one, other = graph(5), graph(6)
    assert sparse_checksum([one]) == sparse_checksum([one.clone()]) != sparse_checksum([other])


def test_a_batch_is_cut_between_graphs_unless_that_is_uneven():
    def rows_of(sizes):
        batch = Batch.from_data_list(list(map(graph, sizes)))
        found = rows_between_graphs({"graphs": batch}, lambda length: even_rows(length, 2, 0, ()))
        return batch, {length: rows.sizes for length, rows in found.items()}

    torch.manual_seed(0)
    batch, found = rows_of([20, 20, 21, 21])
    first_edges = batch[0].num_edges + batch[1].num_edges
    assert found == {82: (40, 42), batch.num_edges: (first_edges, batch.num_edges - first_edges)}
    assert rows_of([5, 5, 5, 40])[1] == {}
