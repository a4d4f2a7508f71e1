# SGD with Nesterov momentum.
_target_: torch.optim.SGD
lr: 0.01
momentum: 0.99
nesterov: true
weight_decay: 3.0e-5
