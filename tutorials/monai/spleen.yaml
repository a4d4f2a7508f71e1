# MONAI's spleen tutorial (3d_segmentation/spleen_segmentation_3d.ipynb), for the Decathlon's Task09_Spleen.
defaults:
  - override /scheduler: constant
  - override /transforms: none

data:
  spacing: [1.5, 1.5, 2.0]      # Spacingd
  intensities:
    all: {window: [-57, 164]}   # ScaleIntensityRanged
  crop: true                    # CropForegroundd
  patch_size: [96, 96, 96]      # RandCropByPosNegLabeld
  foreground_share: 0.5         # its pos=1, neg=1
trainer:
  batch_size: 8                 # two cases, and its num_samples=4
  max_steps: 9600               # 600 epochs of 16 steps
model:
  _target_: monai.networks.nets.UNet
  channels: [16, 32, 64, 128, 256]
  strides: [2, 2, 2, 2]
  num_res_units: 2
  norm: batch
loss:
  _target_: monai.losses.DiceLoss
  to_onehot_y: true
  softmax: true
optimizer:
  _target_: torch.optim.Adam
  lr: 1.0e-4
metrics:
  val_dice: {_target_: monai.metrics.DiceMetric, include_background: false}
