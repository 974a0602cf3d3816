"""The mathematics of quantization: tensors and numbers in and out, and no I/O."""
