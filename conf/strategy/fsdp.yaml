# One process a device, each with a shard of the model, its gradients and the optimizer's state.
defaults:
  - /dpx_schema/ddp@_here_
  - _self_

name: dpx_fsdp
