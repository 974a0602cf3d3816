"""This package runs safetensors variants in transformers."""
