# No augmentation.
_target_: medtrain.Augment
strength: 0
mirror_axes: []
