"""From a cached case to a batch of training patches."""
