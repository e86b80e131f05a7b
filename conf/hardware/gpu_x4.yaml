# Four GPUs a node.
defaults:
  - /dpx_schema/hardware@_here_
  - _self_

accelerator: cuda
devices: 4
num_nodes: 1
backend: nccl
num_workers: auto
pin_memory: true
