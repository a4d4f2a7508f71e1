# Soft Dice plus focal loss.
_target_: monai.losses.DiceFocalLoss
softmax: ${plan.softmax}
to_onehot_y: ${plan.softmax}
sigmoid: ${plan.sigmoid}
gamma: 2.0
batch: false
