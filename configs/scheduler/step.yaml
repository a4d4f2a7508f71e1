# Warm-up, then a cut by `factor` every `every_steps` steps (unset: each third of the run).
_target_: medtrain.StepDecay
every_steps: null
factor: 0.1
warmup: 0.05
