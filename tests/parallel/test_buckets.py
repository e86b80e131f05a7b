"""A bucket holds earlier gradients, adds fresh ones with their factor, and hands them back as views."""

import pytest
import torch
from torch import nn

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.parallel.buckets import Bucket

AS_NUMBER = pytest.mark.parametrize("number", [float, torch.tensor], ids=["on the host", "on the device"])


def give(parameters, *gradients):
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = None if gradient is None else torch.full_like(parameter, gradient)


def filled(held, fresh, *arguments):
    """The bucket, and its parameters' gradients."""
    parameters = [nn.Parameter(torch.zeros(2)) for _ in held]
    bucket = Bucket(parameters, 0)
    give(parameters, *held)
    bucket.hold()
    assert all(parameter.grad is None for parameter in parameters)
    give(parameters, *fresh)
    bucket.fill(*arguments)
    bucket.publish(bucket.used)
    return bucket, [None if parameter.grad is None else parameter.grad.unique().item() for parameter in parameters]


@AS_NUMBER
def test_held_and_fresh_gradients_get_their_own_factors(number):
    _, gradients = filled([8, 8, None, None], [2, None, 2, None], 0.5, number(3.0), True)
    assert gradients == [10, 4, 6, None]


@AS_NUMBER
@pytest.mark.parametrize(("held", "expected"), [([8, None], [8, 0]), ([None, None], [0, 0])])
def test_a_factor_of_zero_wipes_out_nan(number, held, expected):
    assert filled(held, [torch.nan, torch.inf], 1, number(0.0), True)[1] == expected


def test_gradients_that_do_not_count_are_dropped():
    assert filled([8, None], [2, 2], 1, 1.0, False)[1] == [8, None]


@pytest.mark.parametrize(
    ("counted", "flags"), [(True, [1, 1, 0]), (torch.tensor(True), [1, 1, 0]), (torch.tensor(False), [1, 0, 0])]
)
def test_flags_say_which_parameters_have_a_gradient(counted, flags):
    bucket, _ = filled([8, None, None], [None, 2, None], 1, 1.0, counted)
    bucket.write_flags(counted)
    assert bucket.flags.tolist() == flags
    assert bucket.lacks_a_gradient()


def test_a_gradient_is_a_view_in_its_parameters_layout():
    weight = nn.Parameter(torch.zeros(2, 3, 2, 2).contiguous(memory_format=torch.channels_last))
    bucket = Bucket([weight], 0)
    bucket.hold()
    weight.grad = gradient = torch.arange(24.0).view(2, 3, 2, 2)
    bucket.fill(1, 1.0, True)
    bucket.publish(bucket.used)
    bucket.buffer().mul_(2)
    assert weight.grad.stride() == weight.stride()
    assert torch.equal(weight.grad, 2 * gradient)


def test_a_sparse_gradient_is_refused():
    weight = nn.Parameter(torch.zeros(2))
    bucket = Bucket([weight], 0)
    bucket.hold()
    weight.grad = torch.ones(2).to_sparse()
    with pytest.raises(ConfigurationError, match="sparse gradients"):
        bucket.fill(1, 1.0, True)
