# medtrain's residual U-Net, in 2D or 3D, as deep and wide as the plan says.
_target_: medtrain.PlannedUNet
widths: ${plan.features}
pooling: ${plan.strides}
kernels: ${plan.kernels}
depths: ${plan.depths}
norm: ${plan.norm}
slice_axis: ${plan.slice_axis}
activation: ${plan.activation}
extra_heads: ${plan.extra_heads}
