import resource

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from torch.utils.data import DataLoader

from lightning_dpx.data.order import Order
from lightning_dpx.data.sliced_loader import Cursor
from lightning_dpx.data.slicing import Layout, cut


def test_ten_on_three_devices():
    assert Layout(3, (0,)).slices(10) == (4, 3, 3)
    assert [cut(10, 2, device, 4) for device in range(2)] == [[(0, 4), (4, 4)], [(8, 2)]]


@given(size=st.integers(1, 200), devices=st.integers(1, 20), micro=st.none() | st.integers(1, 30))
def test_spans_cover_the_batch_once_in_order(size, devices, micro):
    row_ranges = [
        row_range for device in range(devices) for row_range in cut(size, devices, device, micro) if row_range.rows
    ]
    assert [row for row_range in row_ranges for row in range(size)[row_range.window]] == list(range(size))
    if micro:
        assert row_ranges == cut(size, 1, 0, micro)
    else:
        slices = Layout(devices, (0,)).slices(size)
        assert max(slices) - min(slices) <= 1


@pytest.mark.skipif(not psutil.LINUX, reason="ru_maxrss has other units elsewhere")
def test_the_order_of_50_million_samples_takes_under_8_bytes_each():
    def bytes_a_sample(count=50_000_000):
        before = psutil.Process().memory_info().rss
        batches = Order(DataLoader(range(count), batch_size=64, shuffle=True)).batches(0, Cursor(samples=count // 2))
        assert len(next(batches)) == 64
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / count

    assert on_ranks(bytes_a_sample)[0] < 8
