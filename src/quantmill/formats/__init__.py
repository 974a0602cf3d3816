"""How quantized matrices lie in safetensors files: tensors in, tensors out."""
