defaults:
  - dpx_schema/hardware@hardware # So that a profile of your own is checked, and may leave keys out.
  - hardware: auto
  - strategy: ddp
  - model: digits
  - data: digits
  - _self_

seed: 0

# auto: go on from the output folder's checkpoints, if it has any. false: start a new run.
# Or the folder or checkpoint file of another run.
resume: auto
# Keys of the model, the data or the trainer that may differ from the resumed checkpoint's, as in [data.batch_size].
allow_changes: []

# Arguments of Lightning's Trainer. Add others with +trainer.NAME=VALUE.
trainer:
  max_epochs: 12
  max_steps: -1
  precision: 32-true
  accumulate_grad_batches: 1
  gradient_clip_val: null
  log_every_n_steps: 10
  enable_progress_bar: true
