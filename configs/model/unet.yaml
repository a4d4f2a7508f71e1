# MONAI's residual UNet.
_target_: monai.networks.nets.UNet
channels: ${plan.features}
strides: ${plan.downsampling}
num_res_units: 2
norm: instance
dropout: 0.0
