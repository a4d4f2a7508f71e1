# Adam.
_target_: torch.optim.Adam
lr: 0.001
