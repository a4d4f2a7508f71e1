# AdamW, at a rate that suits the planned width.
_target_: torch.optim.AdamW
lr: ${plan.learning_rate}
betas: [0.9, 0.99]
weight_decay: 0.05
