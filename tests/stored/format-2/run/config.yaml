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
  images: null
  masks: null
  series: null
  split: null
  fold: 0
  folds: 7
  subjects: null
  labels: null
  ignore_label: null
  aliases: null
  mask_order: null
  undrawn: null
  resample: false
  affine: null
  max_voxels: 2147483648
  cache_dir: null
  workers: null
  spacing:
  - 1.51
  - 1.575
  - 1.455
  crop: true
  normalization: null
  intensities: null
  patch_size:
  - 16
  - 16
  - 16
  foreground_share: 0.85
  mirror_axes:
  - left-right
  - posterior-anterior
  - inferior-superior
  activation: softmax
  postprocess: true
  synthetic:
    kind: organs
    cases: 30
    size: 48
    channels: 2
    classes: 3
    seed: 0
trainer:
  max_steps: 150
  budget: null
  pace: null
  batch_size: 2
  accumulation: 1
  steps_per_epoch: 3
  clip_grad_norm: null
  precision: auto
  exact: false
  whole_batch_loss: null
  channels_last: null
  compile: false
  run_ahead: null
  max_skipped_steps: 0
  init_from: null
  freeze: null
  ema: null
validation:
  every_steps: 0
  overlap: 0.5
  window_batch: 2
  surface_tolerance: 1.0
  lesions: false
  lesion_iou: 0.1
  lesion_min_ml: 0.0
  patience: null
  min_delta: 0.0
checkpoint:
  every: 10m
  every_steps: 145
  keep: 2
logging:
  every_steps: 25
  tensorboard: false
  tracker: null
model:
  _target_: medtrain.PlannedUNet
  widths:
  - 4
  - 8
  pooling:
  - - 2
    - 2
    - 2
  - - 2
    - 2
    - 2
  kernels:
  - - 3
    - 3
    - 3
  - - 3
    - 3
    - 3
  depths:
  - 1
  - 2
  norm: batch
  slice_axis: null
  activation: softmax
  extra_heads: 0
loss:
  _target_: medtrain.DiceCrossEntropy
  activation: softmax
  batch: true
  logarithmic: true
objective:
  _target_: medtrain.Supervised
optimizer:
  _target_: medtrain.Muon
  lr: 0.02
  weight_decay: 0.05
scheduler:
  _target_: medtrain.PolynomialDecay
  power: 0.9
  warmup: 0.05
transforms:
  _target_: medtrain.Augment
  strength: 0.5
  mirror_axes:
  - left-right
  - posterior-anterior
  - inferior-superior
metrics: {}
handlers: {}
