"""A replica sees a module's containers with their tensors on its own device, and its writes reach the first one."""

import functools
import pickle
from collections import defaultdict

import pytest
import torch
from ranks import on_ranks

from lightning_dpx.parallel.crossing import Crossing

pytestmark = pytest.mark.simulated
FIRST, OWN = torch.device("cuda", 0), torch.device("cuda", 1)


def on_gpus(test):
    @functools.wraps(test)
    def in_a_fork():
        on_ranks(test)

    return in_a_fork


def placed(tensor):
    return tensor.device, tensor.item()


@on_gpus
def test_only_the_first_devices_tensors_cross():
    crossing = Crossing(FIRST, OWN)
    on_first, on_host, text = crossing.out((torch.tensor(1, device=FIRST), torch.tensor(2), "a"))
    assert (placed(on_first), placed(on_host), text) == ((OWN, 1), (torch.device("cpu"), 2), "a")
    assert [each.device.index for each in crossing.back([on_first, on_host])] == [0, None]


@on_gpus
def test_a_tensor_crosses_once_until_it_changes_or_is_unused_for_a_step():
    crossing, tensor = Crossing(FIRST, OWN), torch.tensor(1, device=FIRST)
    copy = crossing.out(tensor)
    crossing.begin_step()
    assert crossing.out(tensor) is copy
    tensor += 1
    assert placed(copy := crossing.out(tensor)) == (OWN, 2)
    crossing.begin_step()
    crossing.begin_step()
    assert crossing.out(tensor) is not copy


@on_gpus
def test_a_copy_from_an_evaluation_is_not_used_in_training():
    crossing, tensor = Crossing(FIRST, OWN), torch.tensor(1, device=FIRST)
    with torch.inference_mode():
        assert crossing.out(tensor).is_inference()
    assert not crossing.out(tensor).is_inference()


@on_gpus
def test_a_dict_is_shared_and_holds_its_tensors_on_the_first_device():
    cache = {"old": 0}
    seen = Crossing(FIRST, OWN).out(cache)
    seen["a"] = torch.tensor(1, device=OWN)
    assert placed(seen.setdefault("a", None)) == placed(seen.get("a")) == (OWN, 1)
    del seen["old"]
    assert {key: placed(value) for key, value in cache.items()} == {"a": (FIRST, 1)}


@on_gpus
def test_writes_to_a_nested_list_reach_the_original_once():
    outputs = defaultdict(list)
    seen = Crossing(FIRST, OWN).out(outputs)
    seen["train"].append(torch.tensor(1, device=OWN))
    seen["train"] += (torch.tensor(value, device=OWN) for value in (2, 3))
    assert list(map(placed, outputs["train"])) == [(FIRST, 1), (FIRST, 2), (FIRST, 3)]


@on_gpus
def test_shared_containers_pickle_as_plain_ones():
    copied = pickle.loads(pickle.dumps(Crossing(FIRST, OWN).out({"a": [1]})))
    assert (copied, type(copied), type(copied["a"])) == ({"a": [1]}, dict, list)


def test_on_one_device_a_container_is_itself():
    values = [torch.ones(1)]
    assert Crossing(FIRST, FIRST).out(values) is values
