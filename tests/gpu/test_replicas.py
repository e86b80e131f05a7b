"""Under dpx_dp, a module's attributes behave as on one GPU."""

from collections import defaultdict

import pytest
import torch
from torch import nn
from toys import Net, PlainSGD, assert_matches_stock

pytestmark = pytest.mark.gpu


class Keeping(PlainSGD):
    def __init__(self):
        super().__init__()
        self.cpu_rows, self.gpu_rows, self.by_stage, self.cache = [], [], defaultdict(list), {}
        self.table = torch.arange(16, dtype=torch.float64)

    def on_fit_start(self):
        self.scales = [torch.full((4,), 2.0, device=self.device)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + torch.ones(4, device="cuda"), *batch[1:]]

    def loss(self, batch):
        x, y, index = batch
        if "offset" not in self.cache:
            self.cache["offset"] = torch.arange(4, device=self.device)
        self.cpu_rows.append(self.table[index.cpu()] + index.cpu())
        self.gpu_rows.append(index)
        self.by_stage["train"].append(index)
        return super().loss([x * self.scales[0] + self.cache["offset"], y])

    def on_train_end(self):
        kept = [torch.cat(self.cpu_rows), torch.cat(self.gpu_rows), torch.cat(self.by_stage["train"]).sort().values]
        self.seen = [(str(each.device), each.tolist()) for each in (*kept, self.cache["offset"])]


def test_lists_tensors_caches_and_transfer_hooks():
    run = assert_matches_stock("dp", 2, model=Keeping, max_epochs=1)
    rows = list(range(16))
    assert run["seen"] == [("cpu", [2 * row for row in rows]), ("cuda:0", rows), ("cuda:0", rows), ("cuda:0", rows[:4])]


def test_two_replicas_on_one_card_with_batch_norm():
    options = {"parallel_devices": [torch.device("cuda", 0)] * 2}
    run = assert_matches_stock("dp", 1, options, model=lambda: Net(nn.BatchNorm1d(6)))
    assert run["plan"].devices == 2
