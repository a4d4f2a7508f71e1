"""From folders and manifests to a checked `Dataset`."""
