# Random quarter turns. The first and last patch edge must be equal.
_target_: monai.transforms.RandRotate90d
keys: [image, label]
prob: 0.5
spatial_axes: [0, 2]
