"""This package runs calibration text through a model, for both the tuned and the safetensors methods."""
