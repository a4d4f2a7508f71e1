# Muon, or AdamW for networks that are wide at full resolution.
_target_: ${plan.optimizer}
lr: ${plan.learning_rate}
weight_decay: ${plan.weight_decay}
