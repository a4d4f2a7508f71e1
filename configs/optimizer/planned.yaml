# Muon for the narrow networks of short runs, AdamW for the widest.
_target_: ${plan.optimizer}
lr: ${plan.learning_rate}
weight_decay: 0.05
