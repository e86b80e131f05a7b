# Whatever this machine and its launcher offer.
defaults:
  - /dpx_schema/hardware@_here_
  - _self_

accelerator: ${dpx.machine:accelerator}
devices: ${dpx.machine:devices}
num_nodes: ${dpx.machine:nodes}
backend: null
num_workers: auto
pin_memory: ${dpx.machine:has_gpus}
