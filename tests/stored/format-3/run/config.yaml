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
  unlabelled: null
  unlabelled_share: 0.5
  teacher_dice: 0.5
  submitted: null
  split: null
  fold: 0
  folds: 5
  subjects: null
  labels:
    liver: 1
    kidney: 2
  ignore_label: null
  aliases: null
  codes: null
  mask_order: null
  undrawn: null
  resample: false
  affine: null
  accept: null
  max_voxels: 2147483648
  cache_dir: null
  workers: null
  on_device: null
  spacing:
  - 1.5
  - 1.5
  - 6.0
  crop: true
  normalization: null
  intensities: null
  patch_size:
  - 16
  - 16
  - 1
  foreground_share: 0.5
  mirror_axes:
  - left-right
  - posterior-anterior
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
  batch_size: 8
  accumulation: 1
  steps_per_epoch: 1
  clip_grad_norm: null
  precision: auto
  exact: false
  whole_batch_loss: null
  channels_last: null
  compile: null
  graph: true
  run_ahead: null
  max_skipped_steps: 0
  init_from: null
  freeze: null
  ema: null
validation:
  every_steps: 0
  overlap: 0.5
  window_batch: 2
  surface_tolerance: null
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
    - 1
  - - 2
    - 2
    - 1
  kernels:
  - - 3
    - 3
    - 1
  - - 3
    - 3
    - 1
  depths:
  - 1
  - 2
  norm: batch
  slice_axis: 2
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
  strength: 0.0
  mirror_axes:
  - left-right
  - posterior-anterior
  least_degrees: 7.0
  scanners: 0.3
metrics: {}
handlers: {}
