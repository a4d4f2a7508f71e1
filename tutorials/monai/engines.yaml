# MONAI's example of engines and handlers (modules/engines/unet_training_dict.py), on generated spheres.
data:
  synthetic: {kind: spheres, cases: 40, size: 128, channels: 1, classes: 1}
  folds: 2                      # half of the volumes validate
  activation: sigmoid
  normalization: minmax         # ScaleIntensityd
  patch_size: [96, 96, 96]      # RandCropByPosNegLabeld
  foreground_share: 0.5
trainer:
  batch_size: 8
  steps_per_epoch: 10
  max_steps: 50
validation:
  every_steps: 20               # ValidationHandler(interval=2)
model:
  _target_: monai.networks.nets.UNet
  channels: [16, 32, 64, 128, 256]
  strides: [2, 2, 2, 2]
  num_res_units: 2
loss: {_target_: monai.losses.DiceLoss, sigmoid: true}
optimizer: {_target_: torch.optim.Adam, lr: 1.0e-3}
transforms: {_target_: monai.transforms.RandRotate90d, keys: [image, label], prob: 0.5, spatial_axes: [0, 2]}
metrics:
  val_mean_dice: {_target_: monai.handlers.MeanDice, include_background: true}
  val_acc: {_target_: ignite.metrics.Accuracy}
  train_acc: {_target_: ignite.metrics.Accuracy, stage: training}
handlers:
  rate:
    _target_: monai.handlers.LrScheduleHandler
    lr_scheduler: {_target_: torch.optim.lr_scheduler.StepLR, optimizer: "@optimizer", step_size: 2, gamma: 0.1}
  stop_by_loss: {_target_: monai.handlers.EarlyStopHandler, patience: 20, epoch_level: false}
  stats:
    _target_: monai.handlers.StatsHandler
    tag_name: train_loss
    output_transform: {_target_: monai.handlers.from_engine, keys: [loss], first: true}
  curves:
    _target_: monai.handlers.TensorBoardStatsHandler
    log_dir: ${run.dir}/monai
    tag_name: train_loss
    output_transform: {_target_: monai.handlers.from_engine, keys: [loss], first: true}
  save_epochs:
    _target_: monai.handlers.CheckpointSaver
    save_dir: ${run.dir}/monai
    save_dict: {net: "@network", opt: "@optimizer"}
    save_interval: 2
  stop_by_dice:
    _target_: monai.handlers.EarlyStopHandler
    stage: validation
    patience: 2
    score_function: {_target_: monai.handlers.stopping_fn_from_metric, metric_name: val_mean_dice}
  validation_stats: {_target_: monai.handlers.StatsHandler, stage: validation}
  validation_curves: {_target_: monai.handlers.TensorBoardStatsHandler, stage: validation, log_dir: "${run.dir}/monai"}
  pictures:
    _target_: monai.handlers.TensorBoardImageHandler
    stage: validation
    log_dir: ${run.dir}/monai
    batch_transform: {_target_: monai.handlers.from_engine, keys: [image, label]}
    output_transform: {_target_: monai.handlers.from_engine, keys: [pred]}
  save_best:
    _target_: monai.handlers.CheckpointSaver
    stage: validation
    save_dir: ${run.dir}/monai
    save_dict: {net: "@network"}
    save_key_metric: true
