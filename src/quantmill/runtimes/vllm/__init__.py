"""This package runs safetensors files in vLLM, which has a Python environment of its own."""
