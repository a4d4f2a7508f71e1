# Warm-up, then half a cosine down to zero.
_target_: medtrain.CosineDecay
warmup: 0.05
