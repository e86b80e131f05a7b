# CPU processes or threads. Set hardware.devices to their number.
defaults:
  - /dpx_schema/hardware@_here_
  - _self_

accelerator: cpu
devices: 1
num_nodes: 1
backend: gloo
num_workers: null
pin_memory: false
