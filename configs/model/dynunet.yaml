# nnU-Net's plain network, with deep supervision.
_target_: monai.networks.nets.DynUNet
filters: ${plan.features}
kernel_size: ${plan.kernels}
strides: ${plan.strides}
upsample_kernel_size: ${plan.downsampling}
deep_supervision: true
deep_supr_num: ${plan.deep_heads}
