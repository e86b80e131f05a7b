# One GPU.
defaults:
  - /dpx_schema/hardware@_here_
  - _self_

accelerator: cuda
devices: 1
num_nodes: 1
backend: nccl
num_workers: auto
pin_memory: true
