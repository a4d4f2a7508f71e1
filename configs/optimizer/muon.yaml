# Muon for the convolution kernels, and AdamW for the rest.
_target_: medtrain.Muon
lr: ${plan.learning_rate}
weight_decay: 0.05
