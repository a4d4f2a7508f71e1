format: 1
seed: 0
run:
  dir: null
launch:
  nproc: null
  device: auto
  threads: 1
  stall_timeout: 10m
data:
  root: ../data
  split: null
  fold: 0
  folds: 3
  subjects: null
  labels: null
  ignore_label: null
  affine: null
  max_voxels: 2147483648
  cache_dir: null
  workers: null
  spacing:
  - 1.46
  - 1.58
  - 1.39
  normalization: null
  patch_size:
  - 16
  - 16
  - 16
  foreground_share: 0.33
  mirror_axes:
  - left-right
  - posterior-anterior
  - inferior-superior
  activation: softmax
  synthetic:
    kind: organs
    cases: 10
    size: 20
    channels: 2
    classes: 2
    seed: 0
trainer:
  max_steps: 30
  budget: null
  batch_size: 2
  accumulation: 1
  steps_per_epoch: 1
  clip_grad_norm: null
  precision: auto
  exact: false
  whole_batch_loss: null
  channels_last: null
  compile: false
  max_skipped_steps: 0
  init_from: null
validation:
  every_steps: 15
  overlap: 0.5
  window_batch: 2
  surface_tolerance: 1.0
  patience: null
  min_delta: 0.0
checkpoint:
  every: 10m
  every_steps: 25
  keep: 2
logging:
  every_steps: 1
  tensorboard: false
model:
  _target_: monai.networks.nets.UNet
  channels:
  - 2
  - 4
  - 4
  strides:
  - 2
  - 2
  num_res_units: 1
  norm: instance
  dropout: 0.0
loss:
  _target_: medtrain.DiceCrossEntropy
  activation: softmax
  batch: false
objective:
  _target_: medtrain.Supervised
optimizer:
  _target_: torch.optim.SGD
  lr: 0.1
  momentum: 0.9
  nesterov: true
  weight_decay: 3.0e-05
scheduler:
  _target_: medtrain.PolynomialDecay
  power: 0.9
  warmup: 0.05
transforms:
  _target_: monai.transforms.RandRotate90d
  keys:
  - image
  - label
  prob: 0.5
  spatial_axes:
  - 0
  - 2
metrics: {}
handlers: {}
