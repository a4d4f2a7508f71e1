# Two passes, one of them on a dimmed image, that must also agree with each other.
_target_: medtrain.Consistency
weight: 0.1
gain: 0.9
