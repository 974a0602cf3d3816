"""This package holds the mathematics of quantization. It works on tensors and numbers, and opens no file."""
