# Soft Dice of the foreground plus cross-entropy, in the form that the plan chooses.
_target_: medtrain.DiceCrossEntropy
activation: ${plan.activation}
batch: ${plan.batch_dice}
logarithmic: ${plan.logarithmic_dice}
