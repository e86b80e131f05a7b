defaults:
  - dpx_schema/hardware@hardware # So that a profile of your own is checked, and may leave keys out.
  - hardware: cpu
  - strategy: ddp
  - _self_

hydra:
  searchpath:
    - pkg://lightning_dpx.conf

seed: 0

trainer:
  _target_: lightning.pytorch.Trainer
  strategy: ${strategy}
  accelerator: ${hardware.accelerator}
  devices: ${hardware.devices}
  num_nodes: ${hardware.num_nodes}
  precision: 64-true
  max_epochs: 2
  logger: false
  enable_checkpointing: false
