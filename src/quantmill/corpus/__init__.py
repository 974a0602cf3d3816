"""Calibration and evaluation sets: documents are drawn once, then cut into windows of each model's tokens."""
