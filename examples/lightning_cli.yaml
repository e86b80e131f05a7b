# For lightning_cli.py. A strategy with options is given by its class.
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
  strategy:
    class_path: lightning_dpx.DPXDDPStrategy
    init_args:
      on_nonfinite: error
data:
  batch_size: 32 # The global batch, on any number of devices.
