"""Scores of masks against labels, on the original grid."""
