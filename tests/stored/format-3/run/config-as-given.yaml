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
  spacing: null
  crop: null
  normalization: null
  intensities: null
  patch_size: null
  foreground_share: null
  mirror_axes: null
  activation: null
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
  steps_per_epoch: null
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
  pooling: ${plan.strides}
  kernels: ${plan.kernels}
  depths: ${plan.depths}
  norm: ${plan.norm}
  slice_axis: ${plan.slice_axis}
  activation: ${plan.activation}
  extra_heads: ${plan.extra_heads}
loss:
  _target_: medtrain.DiceCrossEntropy
  activation: ${plan.activation}
  batch: ${plan.batch_dice}
  logarithmic: ${plan.logarithmic_dice}
objective:
  _target_: medtrain.Supervised
optimizer:
  _target_: ${plan.optimizer}
  lr: 0.02
  weight_decay: ${plan.weight_decay}
scheduler:
  _target_: medtrain.PolynomialDecay
  power: 0.9
  warmup: 0.05
transforms:
  _target_: medtrain.Augment
  strength: ${plan.augmentation}
  mirror_axes: ${plan.mirror_axes}
  least_degrees: ${plan.least_degrees}
  scanners: ${plan.scanners}
metrics: {}
handlers: {}
