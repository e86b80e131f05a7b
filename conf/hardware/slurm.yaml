# One device for each task that srun has started.
defaults:
  - /dpx_schema/hardware@_here_
  - _self_

accelerator: ${dpx.machine:accelerator}
devices: ${dpx.machine:tasks_per_node}
num_nodes: ${dpx.machine:nodes}
backend: null
num_workers: auto
pin_memory: ${dpx.machine:has_gpus}
