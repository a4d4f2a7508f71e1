# MONAI's 3D segmentation example: spheres in 128³ volumes, five epochs of ten steps.
defaults:
  - override /model: unet
  - override /loss: dice
  - override /optimizer: adam
  - override /scheduler: step
  - override /transforms: rot90

data:
  synthetic: {kind: spheres, cases: 20, size: 128, channels: 1, classes: 1}
  normalization: minmax
  patch_size: [96, 96, 96]
  foreground_share: 0.5
  activation: sigmoid
model:
  channels: [16, 32, 64, 128, 256]
  strides: [2, 2, 2, 2]
  num_res_units: 2
optimizer:
  lr: 0.001
scheduler:
  every_steps: 20
  factor: 0.1
  warmup: 0
trainer:
  max_steps: 50
  steps_per_epoch: 10
  batch_size: 8
metrics:
  accuracy:
    _target_: medtrain.VoxelAccuracy
    largest_component: true
    stage: training
validation:
  every_steps: 0
checkpoint:
  every_steps: 20
