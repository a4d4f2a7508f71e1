"""The YAML files that Hydra composes; installed as `medtrain.configs`."""
