# The option that each group starts from. Every other default is in medtrain/config/schema.py.
defaults:
  - model: auto
  - loss: dice_ce
  - objective: supervised
  - optimizer: planned
  - scheduler: polynomial
  - transforms: planned
  - _self_
