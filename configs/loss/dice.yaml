# Soft Dice.
_target_: monai.losses.DiceLoss
softmax: ${plan.softmax}
to_onehot_y: ${plan.softmax}
sigmoid: ${plan.sigmoid}
batch: false
