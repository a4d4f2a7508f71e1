"""Telling a case, a scan or a mask that is unlike the training data, and what probably happened to it."""
