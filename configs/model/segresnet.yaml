# SegResNet. Patch edges must be multiples of 8.
_target_: monai.networks.nets.SegResNet
init_filters: 16
blocks_down: [1, 2, 2, 4]
blocks_up: [1, 1, 1]
