# One rate throughout.
_target_: medtrain.PolynomialDecay
power: 0
warmup: 0
