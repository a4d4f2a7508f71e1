"""Which cases train and which validate, so that no score comes from a subject that the model has trained on."""
