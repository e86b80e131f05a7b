"""FSDP's private names, which only lightning_dpx/fsdp/torchs.py uses. Run this for each new version of torch."""

from operator import attrgetter

import torch
from ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import optimizer
from torch.utils import _foreach_utils

from lightning_dpx.supervision.job import connected_alone

# Each with the path to its owner, from a module that `fully_shard` has got.
FSDPS = {
    "_get_fsdp_state": "module",
    "_fsdp_param_group _lazy_init _root_post_backward_final_callback _modules": "state",
    "_pre_forward_hook_handle _post_forward_hook_handle": "state",
    "fsdp_params unshard wait_for_unshard post_backward _to_sharded _all_gather_result": "group",
    "mp_policy offload_policy mesh_info": "group",
    "sharded_param _sharded_param_data _unsharded_param all_gather_outputs _post_load_hook_handle": "parameter",
    "is_dtensor fsdp_placement": "parameter",
    "_local_tensor": "shard",
    "_foreach_supported_types": "optimizer",
    "_foreach_supported_types ": "clipping",
    "_module_state_mapping": "states",
}


def test_fsdp_keeps_its_names():
    def missing():
        with connected_alone("gloo"):
            module = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
            module(torch.ones(2))
            state = module._get_fsdp_state()
            parameter = state._fsdp_param_group.fsdp_params[0]
            owners = {"module": module, "state": state, "group": state._fsdp_param_group, "parameter": parameter}
            owners |= {"shard": parameter.sharded_param, "optimizer": optimizer, "clipping": _foreach_utils}
            owners["states"] = attrgetter("distributed._composable_state")(torch)
            return [name for names, key in FSDPS.items() for name in names.split() if not hasattr(owners[key], name)]

    assert on_ranks(missing) == [[]]
