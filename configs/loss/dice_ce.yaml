# Soft Dice of the foreground plus cross-entropy.
_target_: medtrain.DiceCrossEntropy
activation: ${plan.activation}
batch: false
