"""What the look through a project's hooks finds, and what it does not."""

import pytest
import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_only
from torch.distributed import get_rank

from lightning_dpx.adapter.choosing import is_collective
from lightning_dpx.adapter.reading import Reading, uses_arguments


def helper(values):
    dist.all_reduce(values)


class Project:
    def by_module(self):
        torch.distributed.all_gather_object([], None)

    def by_helper(self):
        return [helper(each) for each in self.values]

    def by_method(self):
        self.by_helper()

    def by_import(self):
        from torch.distributed import gather_object

        gather_object(None)

    def by_alias(self):
        import torch.distributed as d

        d.reduce(None, 0)

    def harmless(self):
        dist.barrier()
        dist.broadcast_object_list([])
        if self.global_rank == 0:
            self.all_gather(torch.gather(self.x, 0, self.y)).reduce()

    def by_call(self):
        torch.save(self.values, f"{dist.get_rank()}.pt")

    def by_imported_call(self):
        torch.save(self.values, f"{get_rank()}.pt")

    def asks_by_call(self):
        if dist.get_rank() == 0 and not get_rank():
            print(self.values)

    def by_rank(self):
        torch.save(self.values, f"{self.global_rank}.pt")


@pytest.mark.parametrize(
    ("hook", "found"),
    [
        ("by_module", ["all_gather_object"]),
        ("by_helper", ["all_reduce"]),
        ("by_method", ["all_reduce"]),
        ("by_import", ["gather_object"]),
        ("by_alias", ["reduce"]),
        ("harmless", []),
    ],
)
def test_collectives_are_found_by_any_way_of_naming_them(hook, found):
    project = Project()
    functions = Reading([getattr(project, hook)], [project], follows_objects=True).functions
    assert sorted({each.__name__ for each in functions if is_collective(each)}) == found


def test_asking_if_the_rank_is_zero_is_no_use_of_it():
    def uses(hook):
        return Reading([hook], [hook.__self__], follows_objects=False).uses_beyond_comparing(
            ["global_rank", "get_rank"]
        )

    project = Project()
    assert not any(map(uses, (project.harmless, project.asks_by_call)))
    assert all(map(uses, (project.by_rank, project.by_call, project.by_imported_call)))


def test_a_hook_uses_the_batch_only_if_it_names_it():
    hooks = [
        lambda outputs, batch, index: index,
        rank_zero_only(lambda outputs, batch, index: index),
        lambda *args: None,
        lambda outputs, batch, index: len(batch),
        lambda outputs, batch, index: [outputs for _ in index],
        lambda *args: print(*args),
    ]
    assert [uses_arguments(hook, [0, 1]) for hook in hooks] == [False] * 3 + [True] * 3
