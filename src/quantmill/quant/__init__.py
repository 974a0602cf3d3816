"""The mathematics of quantization works on tensors and numbers, and opens no file."""
