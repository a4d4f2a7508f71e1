# A residual DynUNet, as deep and wide as the plan says.
_target_: monai.networks.nets.DynUNet
filters: ${plan.features}
kernel_size: ${plan.kernels}
strides: ${plan.strides}
upsample_kernel_size: ${plan.downsampling}
res_block: true
deep_supervision: ${plan.deep_supervision}
deep_supr_num: ${plan.deep_heads}
