"""This package packs quantized matrices into the tensors of safetensors files, and unpacks them."""
