# One pass through the network, with a loss on every head.
_target_: medtrain.Supervised
