# A few seconds of work, to see that everything runs.
defaults:
  - override /model: unet
  - override /optimizer: adamw
  - override /transforms: full

data:
  synthetic: {cases: 10, size: 20, channels: 2, classes: 2}
  patch_size: [16, 16, 16]
model:
  channels: [4, 8, 16]
  strides: [2, 2]
  num_res_units: 1
trainer:
  max_steps: 12
  batch_size: 4
