# MONAI's brain tumour tutorial (3d_segmentation/brats_segmentation_3d.ipynb), for the Decathlon's Task01_BrainTumour.
data:
  labels:                       # ConvertToMultiChannelBasedOnBratsClassesd, the outermost region first
    whole tumour: [1, 2, 3]
    tumour core: [2, 3]
    enhancing tumour: [3]
  spacing: [1, 1, 1]            # Spacingd
  intensities:
    all: {nonzero: true}        # NormalizeIntensityd
  patch_size: [224, 224, 144]   # RandSpatialCropd
  foreground_share: 0
trainer:
  batch_size: 1
  max_steps: 116400             # 300 epochs of 388 steps
model:
  _target_: monai.networks.nets.SegResNet
  init_filters: 16
  blocks_down: [1, 2, 2, 4]
  blocks_up: [1, 1, 1]
  dropout_prob: 0.2
loss:
  _target_: monai.losses.DiceLoss
  smooth_nr: 0
  smooth_dr: 1.0e-5
  squared_pred: true
  sigmoid: true
optimizer:
  _target_: torch.optim.Adam
  lr: 1.0e-4
  weight_decay: 1.0e-5
scheduler:
  _target_: torch.optim.lr_scheduler.CosineAnnealingLR
  T_max: ${plan.max_steps}      # in steps, where the tutorial counts epochs
transforms:
  _target_: monai.transforms.Compose
  transforms:
    - {_target_: monai.transforms.RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 0}
    - {_target_: monai.transforms.RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 1}
    - {_target_: monai.transforms.RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 2}
    - {_target_: monai.transforms.RandScaleIntensityd, keys: image, factors: 0.1, prob: 1.0}
    - {_target_: monai.transforms.RandShiftIntensityd, keys: image, offsets: 0.1, prob: 1.0}
metrics:
  val_dice: {_target_: monai.metrics.DiceMetric, include_background: true}
