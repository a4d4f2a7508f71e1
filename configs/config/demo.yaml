# Learns three synthetic organs in about a minute on two cores.
data:
  patch_size: [32, 32, 32]
trainer:
  max_steps: 400
  batch_size: 2
validation:
  every_steps: 100
