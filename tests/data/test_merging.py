"""Parts of a batch are joined as one device would have had them."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import tensor

from lightning_dpx.data.merging import UnmergeableError, count_rows, merge

Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    ("first", "second", "whole"),
    [
        (tensor([1, 2]), tensor([3]), tensor([1, 2, 3])),
        (tensor(4.5), tensor(0.0), tensor(3.0)),
        (4.5, 0.0, 3.0),
        (tensor([1, 2]), tensor(3), tensor([1, 2, 3])),
        (tensor([[1, 2]] * 4), tensor([[3]] * 4), tensor([[1, 2, 3]] * 4)),
        (np.array([1, 2]), np.array([3]), np.array([1, 2, 3])),
        ([1, 2], [3], [1, 2, 3]),
        (
            {"a": [tensor([1, 2]), tensor([4, 5])]},
            {"a": [tensor([3]), tensor([6])]},
            {"a": [tensor([1, 2, 3]), tensor([4, 5, 6])]},
        ),
        (Pair(tensor([1, 2]), 7), Pair(tensor([3]), 7), Pair(tensor([1, 2, 3]), 7)),
    ],
    ids=["rows", "means", "floats", "squeezed", "time first", "arrays", "a list of samples", "fields", "a constant"],
)
def test_2_rows_and_1(first, second, whole):
    merged = merge([first, second], [2, 1])
    assert type(merged) is type(whole)
    torch.testing.assert_close(merged, whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (torch.zeros(2, 3), torch.zeros(1, 4), "shapes"),
        ({"a": 1}, {"b": 1}, "different keys"),
        (tensor([1, 2]), None, "different types"),
        (1, 2, "no rule"),
    ],
)
def test_what_cannot_be_joined_says_why(first, second, cause):
    with pytest.raises(UnmergeableError, match=cause):
        merge([first, second], [2, 1])


def test_rows_are_those_of_the_first_array():
    assert count_rows({"scale": tensor(1.0), "x": torch.zeros(5, 2), "y": torch.zeros(7)}) == 5
