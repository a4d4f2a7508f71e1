# Warm-up, then polynomial decay to zero.
_target_: medtrain.PolynomialDecay
power: 0.9
warmup: 0.05
